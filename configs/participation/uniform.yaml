name: uniform
_target_: fedrun.participation.uniform.Uniform
