# torchvision's recipe for Faster R-CNN, from references/detection.
# torchvision reports box AP 37.0 on val2017. Not reproduced here.
tpu: v5e-8
model:
  name: fasterrcnn_resnet50_fpn
  weights_backbone: IMAGENET1K_V1
  trainable_backbone_layers: 3
train:
  batch_size: 16
  epochs: 26
optimizer:
  lr: 0.02
  weight_decay: 0.0001
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [16, 22]
