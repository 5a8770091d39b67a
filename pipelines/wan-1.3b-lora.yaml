# LoRA on Wan 2.1 1.3B, on one node of 8 GPUs: harness run wan-1.3b-lora data.root=FOLDER
plugins:
  mesh:
    sp: 1                     # a clip has 7 blocks; sp 2 needs other `frames` and `positions`
    param_dtype: bfloat16     # counts once `fsdp` is raised
  gather_buffer:
    share: node
    expect: {shape: [16, 3, 60, 104], dtype: bfloat16, buffers: 2, positions: 7}
  distvae: {}
  ema: {decay: 0.99, evaluate: true}
  video: {}

data:
  _target_: harness_plugins.video.VideoData
  root: clips
  frames: 81          # 21 latent frames
  min_frames: 21
  height: 480
  width: 832
  fps: 16
  num_workers: 4
  val_share: 0.02

model:
  _target_: harness_plugins.video.VideoDiffusion
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  block_frames: 3
  lora: {rank: 64, alpha: 64}
  activation_checkpointing: true
  image_share: 0.3
  optimizer: {lr: 1e-4, warmup_steps: 50}
  rollout:
    frames: 321
    window: 5
    sinks: 3
    scheduler: unipc
    steps: 30
    guidance: 5
    negative_prompt: overexposed, static, blurred details, subtitles, worst quality, JPEG artifacts, deformed

trainer:
  devices: 8
  precision: bf16-mixed
  max_steps: 2000
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 500
  num_sanity_val_steps: 0

checkpoint: {every_n_steps: 250}

stages:
  train: {action: fit}
  sample:             # from the captions of the held-out clips
    action: predict
    plugins: {gather_buffer: false, ema: false, harness_plugins.video.QualityDrift: {}}
    trainer: {limit_predict_batches: 1}    # one clip on each GPU
    weights_from: {transformer: "train:ema"}
