# DETR-R50 from its COCO weights on the Penn-Fudan pedestrians. Small enough for two CPU cores.
tpu: v5e-1
model:
  name: detr
  weights: hf://facebook/detr-resnet-50
  num_classes: 2
  options:
    min_size: 256
    max_size: 320
data:
  val_every: 4
  classes: [object=person] # The masks have no class name. Calling it person reuses COCO's classifier weights.
train:
  batch_size: 2
  epochs: 5
optimizer:
  name: adamw
  lr: 0.00005
  weight_decay: 0.0001
  backbone_lr_scale: 0.1
  clip_norm: 0.1
  ema: 0.99
schedule:
  warmup_steps: 30
  decay: cosine
