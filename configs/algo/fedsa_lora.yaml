name: fedsa_lora
_target_: fedrun.algorithms.fedsa_lora.FedSALoRA
_traits_: {printed_name: FedSA-LoRA}
