# torchvision's recipe for RetinaNet v2, from the pull request that added its weights.
# torchvision reports box AP 41.5 on val2017. Not reproduced here.
# Images are resized once, to one of the sizes below. torchvision then resizes them again, to 800, in the model.
tpu: v5e-8
model:
  name: retinanet_resnet50_fpn_v2
  weights_backbone: IMAGENET1K_V2
  options:
    min_size: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
train:
  batch_size: 16
  epochs: 26
optimizer:
  name: adamw
  lr: 0.0001
  weight_decay: 0.05
  norm_weight_decay: 0
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [16, 22]
