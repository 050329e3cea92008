name: fedpa
