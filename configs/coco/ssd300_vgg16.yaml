# torchvision's recipe for SSD300, from its reference scripts.
# torchvision reports box AP 25.1 on val2017. Not reproduced here.
# color_jitter replaces torchvision's photometric distortion, which also swaps colour channels.
tpu: v5e-8
model:
  name: ssd300_vgg16
  weights_backbone: IMAGENET1K_FEATURES
augment:
  color_jitter: 0.4
  zoom_out: 0.5
  iou_crop: true
train:
  batch_size: 32
  epochs: 120
  eval_every: 5
optimizer:
  lr: 0.002
  weight_decay: 0.0005
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [80, 110]
