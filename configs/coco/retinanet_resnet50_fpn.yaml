# torchvision's recipe for RetinaNet, from its reference scripts.
# torchvision reports box AP 36.4 on val2017. Not reproduced here.
tpu: v5e-8
model:
  name: retinanet_resnet50_fpn
  weights_backbone: IMAGENET1K_V1
train:
  batch_size: 16
  epochs: 26
optimizer:
  lr: 0.01
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [16, 22]
