# A run of wan-5b, distilled to 4 steps at LongLive 2.0's sizes: harness run wan-distill causal=RUN data.source=PROMPTS
causal: runs/wan-5b

plugins:
  mesh: {fsdp: 8, param_dtype: bfloat16, wrap: [WanTransformerBlock, UMT5Block]}
  ema: {decay: 0.99, start_step: 40}
  video: {merge_lora: true}       # since the adapters fit only the causal run's weights

data:
  _target_: harness_plugins.video.PromptData
  source: prompts.txt
  height: 704
  width: 1280
  shot_frames: 64     # 2 blocks

model:
  _target_: harness_plugins.video.VideoDistillation
  pretrained: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  block_frames: 8
  scored_frames: 125  # 32 latent frames of 48 x 44 x 80
  lora: {rank: 128, alpha: 128}
  activation_checkpointing: true
  teacher:
    guidance: 4
    negative_prompt: overexposed, static, blurred details, subtitles, worst quality, JPEG artifacts, deformed
  optimizer: {lr: 1e-5}
  critic_optimizer: {lr: 2e-6}
  rollout: {frames: 509, window: 3, steps: 4, fps: 24}

trainer:
  devices: 8
  precision: bf16-mixed
  max_steps: 1000
  log_every_n_steps: 1

checkpoint: {every_n_steps: 50}
guard: {timeout: 1800}

stages:
  distill:
    weights_from: {transformer: "${causal}:ema"}
  sample:
    action: predict
    plugins: {ema: false}
    trainer: {limit_predict_batches: 1}    # one prompt on each replica
    weights_from: {transformer: "distill:ema"}
