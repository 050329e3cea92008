name: custom
_settings_:
  metrics:
    default: null
    group_wide: true
    for_any_part: true
    doc: For any task, a function of the outputs and targets, as `module.name`, that returns a dict of means.
