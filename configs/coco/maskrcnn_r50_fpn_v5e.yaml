# The standard Mask R-CNN, at eight images on each chip of a v5e-8. docs/performance.md has its estimated cost.
# The schedule is torchvision's, with a scaled learning rate. Its accuracy has not been reproduced here.
tpu: v5e-8
model:
  name: maskrcnn_resnet50_fpn
  weights_backbone: IMAGENET1K_V1
  trainable_backbone_layers: 3
  num_classes: 91
  options:
    min_size: 800
    max_size: 1333
    rpn_pre_nms_top_n_train: 2000
    rpn_post_nms_top_n_train: 2000
    box_batch_size_per_image: 512
    box_positive_fraction: 0.25  # This gives 128 mask RoIs.
data:
  canvases: [[800, 1344], [1344, 800]]
  object_slots: 128
train:
  batch_size: 64
  epochs: 26
  precision: bf16
optimizer:
  lr: 0.08
  momentum: 0.9
  weight_decay: 0.0001
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [16, 22]
