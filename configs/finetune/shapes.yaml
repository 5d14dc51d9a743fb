# A very small Mask R-CNN for the generated shapes of docs/tutorial.md. It trains from scratch, so it downloads nothing.
model:
  name: maskrcnn
  backbone: resnet18
  stages: 3
  channels: 32
  options:
    min_size: 64
    max_size: 64
    rpn_post_nms_top_n_train: 32
    rpn_post_nms_top_n_test: 32
    box_batch_size_per_image: 16
    box_detections_per_img: 10
train: {batch_size: 4, epochs: 2}
optimizer: {name: adamw, lr: 0.002}
schedule: {warmup_steps: 10}
