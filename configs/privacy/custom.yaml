name: custom
