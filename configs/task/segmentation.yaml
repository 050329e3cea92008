name: segmentation
_target_: fedrun.tasks.segmentation.Segmentation
_traits_: {has_labels: true, takes_logits: true, usual_model: unet}
