name: fednova
