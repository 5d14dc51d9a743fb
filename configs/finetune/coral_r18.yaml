# A small Mask R-CNN whose int8 stages fit a Coral Edge TPU's cache together. See docs/export.md.
tpu: v5e-1
model:
  name: maskrcnn
  backbone: resnet18
  stages: 3  # The fourth stage would hold three quarters of the weights.
  channels: 64
  weights_backbone: timm/resnet18.a1_in1k
  trainable_backbone_layers: 2
  options:
    min_size: 320
    max_size: 320
    rpn_pre_nms_top_n_train: 500
    rpn_post_nms_top_n_train: 300
    rpn_pre_nms_top_n_test: 200
    rpn_post_nms_top_n_test: 64
    box_batch_size_per_image: 64
    box_detections_per_img: 20
data:
  canvases: [[320, 320]]  # Each canvas needs its own copy of the backbone on the Edge TPU.
train:
  batch_size: 2
  epochs: 12
  eval_every: 4
optimizer:
  lr: 0.01
  clip_norm: 10
