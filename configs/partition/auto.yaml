# The data's own clients (natural) if it has client ids, and otherwise dirichlet.
name: auto
_settings_:
  convention: dirichlet
  capped: dirichlet
