# torchvision's recipe for Keypoint R-CNN, from references/detection.
# torchvision reports box AP 54.6 and keypoint AP 65.0 on val2017. Not reproduced here.
tpu: v5e-8
model:
  name: keypointrcnn_resnet50_fpn
  weights_backbone: IMAGENET1K_V1
  trainable_backbone_layers: 3
data:
  min_visible_keypoints: 10  # As in torchvision, images with fewer are not trained on.
train:
  batch_size: 16
  epochs: 46
optimizer:
  lr: 0.02
  weight_decay: 0.0001
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [36, 43]
