# LoRA on a stock Wan model, on one GPU: harness run wan-finetune data.root=FOLDER
plugins:
  mesh: {sp: 1, fsdp: 1, param_dtype: bfloat16}
  ema: {decay: 0.99, evaluate: true}
  video: {}

data:
  _target_: harness_plugins.video.VideoData
  root: clips
  frames: 81          # 21 latent frames
  min_frames: 17
  height: 480
  width: 832
  buckets: {ratios: ["16:9", "1:1", "9:16"], frames: [1, 17, 33]}    # stills are clips of one frame
  fps: 16
  num_workers: 4
  val_share: 0.02

model:
  _target_: harness_plugins.video.VideoFinetune
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  lora: {rank: 32, alpha: 32}    # null trains all weights
  activation_checkpointing: true
  motion_frames: 1
  optimizer: {lr: 1e-4, warmup_steps: 50}
  rollout:
    frames: 81
    given: 0          # 1 for an I2V model
    steps: 30
    negative_prompt: overexposed, static, blurred details, subtitles, worst quality, JPEG artifacts, deformed

trainer:
  devices: 1
  precision: bf16-mixed
  max_steps: 2000
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 500
  num_sanity_val_steps: 0

checkpoint: {every_n_steps: 250}

stages:
  encode:
    action: predict
    plugins: {gather_buffer: false, ema: false}
    model:
      _target_: harness_plugins.video.LatentEncoder
      pretrained: ${model.pretrained}
      motion_frames: ${model.motion_frames}
    data:
      _target_: harness_plugins.video.LatentCache
      videos: ${data}
      folder: runs/${name}-latents      # outside of the run folder, so that --fresh reuses it
  train:
    data: ${stages.encode.data}
  sample:             # from the captions of the held-out clips
    action: predict
    plugins: {gather_buffer: false, ema: false, harness_plugins.video.QualityDrift: {}}
    trainer: {limit_predict_batches: 4}
    weights_from: "train:ema"
