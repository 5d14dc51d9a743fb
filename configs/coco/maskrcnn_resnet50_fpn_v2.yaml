# torchvision's recipe for Mask R-CNN v2, from the pull request that added its weights.
# torchvision reports box AP 47.4 and mask AP 41.8 on val2017. Not reproduced here.
# It trains from scratch, with batch norm over the whole batch.
tpu: v5e-16
model:
  name: maskrcnn_resnet50_fpn_v2
augment:
  large_scale_jitter: 1024
train:
  batch_size: 64
  epochs: 400
  eval_every: 8
optimizer:
  lr: 0.1
  weight_decay: 0.00004
schedule:
  warmup_steps: 1000
  decay: step
  milestones: [352, 384]
