# Mask R-CNN with a ResNet-18 FPN on the Penn-Fudan pedestrians. Small enough for two CPU cores.
tpu: v5e-1
model:
  name: maskrcnn
  backbone: resnet18
  weights_backbone: timm/resnet18.a1_in1k
  trainable_backbone_layers: 3
  num_classes: 2
  options:
    min_size: 256
    max_size: 320
    rpn_pre_nms_top_n_train: 500
    rpn_post_nms_top_n_train: 300
    rpn_pre_nms_top_n_test: 300
    rpn_post_nms_top_n_test: 100
    box_batch_size_per_image: 64
    box_detections_per_img: 20
data:
  val_every: 4
augment:
  horizontal_flip: 0.5
train:
  batch_size: 2
  epochs: 6
  eval_every: 2
optimizer:
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0001
  clip_norm: 10
schedule:
  warmup_steps: 50
  decay: cosine
