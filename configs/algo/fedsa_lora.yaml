name: fedsa_lora
_target_: fedrun.algorithms.fedsa_lora.FedSALoRA
