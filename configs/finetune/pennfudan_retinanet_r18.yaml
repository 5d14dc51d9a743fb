# RetinaNet with a ResNet-18 FPN on the Penn-Fudan pedestrians. Small enough for two CPU cores.
tpu: v5e-1
model:
  name: retinanet
  backbone: resnet18
  channels: 128
  weights_backbone: timm/resnet18.a1_in1k
  num_classes: 2
  options:
    min_size: 256
    max_size: 320
    detections_per_img: 20
data:
  val_every: 4
train:
  batch_size: 2
  epochs: 10
  eval_every: 5
optimizer:
  name: adamw
  lr: 0.0004
  weight_decay: 0.05
  norm_weight_decay: 0
  bias_weight_decay: 0
  clip_norm: 10
  ema: 0.99
schedule:
  warmup_steps: 50
  decay: cosine
