"""Models in the styles of public projects: what they do with their parameters."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo.base import Style, mlp


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(8, 8)

    def forward(self, x):
        return x + self.inner(x)


class TiedLanguageModel(Style):
    wrap = ("Layer",)

    def build(self):
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.position = nn.Parameter(torch.randn(5, 8) / 10)
        self.head.weight = self.embed.weight

    def loss(self, batch):
        hidden = self.embed(batch["tokens"][:, :-1]) + self.position
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        return F.cross_entropy(self.head(hidden).transpose(1, 2), batch["tokens"][:, 1:])

    def on_validation_epoch_end(self):
        self.log("first logit", self.head(self.embed(torch.tensor([0], device=self.device)))[0, 0])


class SharedMatrices(Style):
    """Two children share a matrix, and so do two blocks. Each has other parameters of its own."""

    wrap = ("Layer",)

    def build(self):
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.net = nn.Sequential(nn.Linear(4, 8), Layer(), Layer(), nn.Linear(8, 1))
        self.second.weight = self.first.weight
        self.net[2].inner[0].weight = self.net[1].inner[0].weight

    def loss(self, batch):
        return super().loss(batch | {"x": self.second(self.first(batch["x"]).tanh())})


class AdaptedTransformer(Style):
    """A peft model, whose `generate` is called in a step and in a hook."""

    def build(self):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        tokens = dict.fromkeys(["bos_token_id", "eos_token_id"])
        config = GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2, **dropouts, **tokens)
        self.model = get_peft_model(
            GPT2LMHeadModel(config), LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
        )

    def loss(self, batch):
        return self.model(input_ids=batch["tokens"], labels=batch["tokens"]).loss

    def continued(self, tokens):
        return self.model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1)[:, -1]

    def validation_step(self, batch):
        self.log("token", self.continued(batch["tokens"]).float().mean())

    def on_validation_epoch_end(self):
        self.log("sample", self.continued(torch.tensor([[1, 2]], device=self.device)).float().mean())


class Recurrent(Style):
    arguments = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}

    def build(self):
        self.embed, self.rnn = nn.Embedding(11, 8), nn.LSTM(8, 8, batch_first=True)

    def loss(self, batch):
        hidden, _ = self.rnn(self.embed(batch["tokens"][:, :-1]))
        return F.cross_entropy(F.linear(hidden, self.embed.weight).transpose(1, 2), batch["tokens"][:, 1:])


class SparseEmbeddings(Style):
    def build(self):
        self.items, self.net = nn.EmbeddingBag(11, 4, sparse=True), mlp()

    def loss(self, batch):
        return (self.net(self.items(batch["tokens"])).squeeze(1) - batch["y"]).square().mean()

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, 0.05)


class Contrastive(Style):
    """As CLIP: a scalar temperature that is clamped in the step, and negatives from all ranks."""

    arguments = {"gradient_clip_val": 0.5}
    per_sample = False

    def build(self):
        self.image, self.text = mlp(4), nn.EmbeddingBag(11, 4)
        self.logit_scale = nn.Parameter(torch.tensor(1.0))

    def loss(self, batch):
        self.logit_scale.data.clamp_(0, 0.98)
        pair = F.normalize(self.image(batch["x"])), F.normalize(self.text(batch["tokens"]))
        images, texts = (self.all_gather(each, sync_grads=True).view(-1, 4) for each in pair)
        return F.cross_entropy(self.logit_scale.exp() * images @ texts.T, torch.arange(len(images)).to(self.device))

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, 0.05, momentum=0.9, foreach=True)


class AngularMargin(Style):
    """Metric learning: class centres that are used directly, and a penalty on all weights."""

    def build(self):
        self.net, self.centres = mlp(4), nn.Linear(4, 3, bias=False)

    def loss(self, batch):
        cosines = F.normalize(self.net(batch["x"])) @ F.normalize(self.centres.weight).T
        penalty = sum(each.abs().sum() for each in self.parameters())
        return F.cross_entropy(4 * cosines, batch["index"] % 3) + 1e-3 * penalty

    def on_before_optimizer_step(self, optimizer):
        self.log("gradient norm", sum(each.grad.norm().item() ** 2 for each in self.parameters()) ** 0.5)
        self.log("weight norm", self.centres.weight.norm())


class Siamese(Style):
    """Two towers around one backbone, and a second name for a part of one."""

    wrap = ("Layer",)

    def build(self):
        backbone = nn.Sequential(nn.Linear(4, 8), Layer())
        self.left, self.right = (nn.Sequential(backbone, nn.Linear(8, 2)) for _ in range(2))
        self.projection = self.left[1]

    def loss(self, batch):
        return (self.left(batch["x"]) - self.right(-batch["x"]) - 1).square().mean()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 5), nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        gates, chosen = (self.router(x) - x.new_tensor([0, 0, 0, 0, 0.8])).softmax(1).max(1)
        out = torch.zeros_like(x)
        for number in chosen.unique():
            rows = chosen == number
            out[rows] = gates[rows, None] * self.experts[number](x[rows])
        return x + out


class MixtureOfExperts(Style):
    """In some steps an expert is used by one rank, and in some by none."""

    def build(self):
        self.net = nn.Sequential(Experts(), Experts(), nn.Linear(4, 1))


class MixtureOfExpertsInBlocks(MixtureOfExperts):
    wrap = ("Experts",)
    arguments = {"accumulate_grad_batches": 2}


class TaskHeads(Style):
    """Each batch is of one task, so ranks call different children."""

    per_sample = False

    def build(self):
        self.trunk, self.heads = mlp(4), nn.ModuleDict({name: nn.Linear(4, 1) for name in "abc"})
        self.log_variances = nn.ParameterList(nn.Parameter(torch.zeros(())) for _ in range(3))

    def loss(self, batch):
        task = int(batch["index"][0]) % 3
        error = (self.heads["abc"[task]](self.trunk(batch["x"])).squeeze(1) - batch["y"]).square().mean()
        return error * (-self.log_variances[task]).exp() + self.log_variances[task]


class EmptyBatches(Style):
    """As a detector does for an image without objects."""

    per_sample = False

    def loss(self, batch):
        skips = batch["index"][0] in (4, 16, 20)
        return batch["x"].new_zeros((), requires_grad=True) if skips else super().loss(batch)


class Bootstrapped(Style):
    """As BYOL: a frozen copy that follows by assignments to `.data`."""

    def build(self):
        self.online, self.predictor = mlp(4), mlp(4)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def loss(self, batch):
        return (self.predictor(self.online(batch["x"])) - self.target(-batch["x"])).square().mean()

    def follow(self):
        for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
            slow.data = 0.8 * slow.data + 0.2 * fast.data

    def on_train_batch_end(self, *_):
        self.follow()


class MomentumContrast(Bootstrapped):
    """As MoCo: the copy follows within the step."""

    def training_step(self, batch):
        self.follow()
        return super().training_step(batch)

    def on_train_batch_end(self, *_):
        pass


class SelfDistillation(Bootstrapped):
    """As DINO: views, a centre, a last layer that is held still at first, and an update through state dicts."""

    wrap = ("Layer",)

    def build(self):
        last = nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
        self.online = nn.Sequential(nn.Linear(4, 8), Layer(), last)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(4))

    def loss(self, batch):
        teacher = self.target(batch["x"])
        loss = sum(
            F.cross_entropy(self.online(batch["x"] * view), (teacher - self.centre).softmax(1)) for view in (1, 2)
        )
        if self.training:
            self.centre.lerp_(self.trainer.strategy.reduce(teacher.mean(0)), 0.1)
        return loss

    def on_before_optimizer_step(self, optimizer):
        for each in self.online[2].parameters() if self.current_epoch == 0 else ():
            each.grad = None

    def on_before_zero_grad(self, optimizer):
        student = self.online.state_dict()
        self.target.load_state_dict({key: old.lerp(student[key], 0.2) for key, old in self.target.state_dict().items()})

    def on_train_batch_end(self, *_):
        pass


class SwappedAverages(Style):
    """An average that the module keeps itself, and swaps in for validation."""

    def on_train_start(self):
        if not hasattr(self, "shadow"):
            self.shadow = {name: each.data.clone() for name, each in self.named_parameters()}

    def on_train_batch_end(self, *_):
        for name, each in self.named_parameters():
            self.shadow[name].lerp_(each.data, 0.3)

    def swap(self):
        for name, each in self.named_parameters():
            each.data, self.shadow[name] = self.shadow[name], each.data

    on_validation_start = on_validation_end = swap

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shadow"] = self.shadow

    def on_load_checkpoint(self, checkpoint):
        self.shadow = checkpoint["shadow"]


class Normalising(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.copy_(F.normalize(self.weight))
        return super().forward(x)


class ForcedWeightNorm(Style):
    """As EDM2 and SwAV: weights that their own forward pass changes."""

    wrap = ("Normalising",)

    def build(self):
        self.net = nn.Sequential(Normalising(4, 5), nn.Tanh(), Normalising(5, 1))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(4), mlp(4, 2)

    def encode(self, x):
        return self.encoder(x).chunk(2, 1)

    def decode(self, z):
        return self.decoder(z)

    def forward(self, x):
        return self.decode(self.encode(x)[0])


class Variational(Style):
    """Calls `encode` and `decode`, and is given its network as a hyperparameter."""

    draws, per_sample = True, False

    def __init__(self, vae=None):
        vae = vae or Autoencoder()
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.vae = vae

    def build(self):
        pass

    def loss(self, batch):
        mean, log_variance = self.vae.encode(batch["x"])
        decoded = self.vae.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return F.mse_loss(decoded, batch["x"]) + (mean.square() + log_variance.exp() - log_variance).mean() / 10

    def on_train_epoch_end(self):
        self.log("sample", self.vae.decode(torch.ones(1, 2, device=self.device)).mean())


class PhysicsInformed(Style):
    """A loss on the network's own derivative."""

    def loss(self, batch):
        with torch.enable_grad():
            x = batch["x"].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return (slope[:, 0] - batch["y"]).square().mean()


class Convolutional(Style):
    """Channels last, batch statistics, spectral normalisation and clipping by value."""

    per_sample = False
    arguments = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}

    def build(self):
        convolutions = nn.Conv2d(1, 3, 2, padding=1), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 3)
        head = nn.utils.spectral_norm(nn.Linear(3, 1))
        self.net = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *convolutions, nn.Flatten(), head)
        self.net.to(memory_format=torch.channels_last)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        # The DDP of older torch cannot broadcast complex weights over gloo.
        self.modes = nn.Parameter(torch.randn(3, dtype=torch.cfloat if torch.__version__ >= "2.11" else torch.float))
        self.gain = nn.Parameter(torch.ones(4).double())
        self.mix = mlp()

    def forward(self, x):
        return self.mix(torch.fft.irfft(torch.fft.rfft(x) * self.modes) * self.gain.float())


class MixedTypes(Style):
    """As a Fourier operator: complex and double parameters beside others."""

    def build(self):
        self.net = Spectral()


class MarkedParameters(Style):
    """As Mamba and fine-tuning scripts: marks and hooks on parameters, and lists of them made early."""

    def build(self):
        self.net = mlp()
        self.net[0].weight.no_weight_decay = True
        self.net[2].weight.register_hook(lambda gradient: gradient * (torch.arange(8) < 4).to(self.device))
        self.slow = [self.net[0].bias, self.net[2].bias]

    def configure_optimizers(self):
        weights = [each for each in self.parameters() if each.ndim == 2]
        groups = [{"params": [each], "weight_decay": 0.5 * (not hasattr(each, "no_weight_decay"))} for each in weights]
        return self.optimizer([*groups, {"params": self.slow, "lr": 0.01}])


class EditsRows(Style):
    """Hooks that write to parts of weights, as for a padding token."""

    def on_fit_start(self):
        if self.trainer.ckpt_path is None:
            nn.init.normal_(self.net[0].weight, generator=torch.Generator(self.device).manual_seed(0))
            nn.init.ones_(self.net[0].bias.data[2:7])

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.net[0].weight[5] = 0.0
            self.net[0].weight.data[:, 1].mul_(0.5)


class EarlyList(Style):
    """A list of parameters from before they were sharded."""

    def build(self):
        self.net = mlp()
        self.penalised = [self.net[0].weight]

    def training_step(self, batch):
        return self.loss(batch) + sum(each.abs().sum() for each in self.penalised) / 10


class MaskedGradients(Style):
    def on_train_start(self):
        self.net[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8)[:, None] % 2).to(self.device))


class Compiled(Style):
    def setup(self, stage):
        self.net = torch.compile(self.net, backend="eager")


class ShardsItsTeacher(Style):
    def build(self):
        self.net, self.teacher = mlp(2), nn.Linear(4, 2).requires_grad_(False)

    def configure_model(self):
        if self.trainer.world_size > 1:
            torch.distributed.fsdp.fully_shard(self.teacher, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return F.mse_loss(self.net(batch["x"]), self.teacher(batch["x"]))


class Adversarial(Style):
    """As DCGAN: one fake for both optimizers, two backward passes for one step, and `zero_grad` on the modules."""

    draws, per_sample = True, False

    def build(self):
        self.automatic_optimization = False
        self.generator, self.critic = mlp(4), mlp()

    def training_step(self, batch):
        generator, critic = self.optimizers()
        fake = self.generator(torch.randn_like(batch["x"]))
        self.critic.zero_grad()
        self.manual_backward(F.softplus(-self.critic(batch["x"])).mean())
        self.manual_backward(F.softplus(self.critic(fake.detach())).mean())
        critic.step()
        loss = F.softplus(-self.critic(fake)).mean()
        self.generator.zero_grad()
        self.manual_backward(loss)
        nn.utils.clip_grad_norm_(self.generator.parameters(), 0.1)
        generator.step()

    def validation_step(self, batch):
        self.log("val", self.critic(batch["x"]).mean())

    def configure_optimizers(self):
        return [self.optimizer(each.parameters()) for each in (self.generator, self.critic)]


class GradientPenalty(Adversarial):
    """As WGAN-GP: toggled optimizers, a derivative in the loss, clipped weights, and a generator that steps seldom."""

    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        with self.toggled_optimizer(critic):
            mixed = batch["x"].lerp(self.generator(torch.randn_like(batch["x"])), 0.5).requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
            self.manual_backward((slope.norm(dim=1) - 1).square().mean() - self.critic(batch["x"]).mean())
            critic.step()
            critic.zero_grad()
        for each in self.critic.parameters():
            each.data.clamp_(-0.4, 0.4)
        with self.toggled_optimizer(generator):
            self.manual_backward(-self.critic(self.generator(torch.randn_like(batch["x"]))).mean())
            if batch_idx % 4 == 3:
                generator.step()
                generator.zero_grad()


class ActorCritic(Style):
    """As SAC: manual optimization with a parameter of the module's own, and a target network."""

    def build(self):
        self.automatic_optimization = False
        self.net, self.log_alpha = mlp(), nn.Parameter(torch.zeros(1))
        self.target = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        wanted = batch["y"] + 0.5 * self.target(-batch["x"]).squeeze(1)
        self.manual_backward(F.mse_loss(self.log_alpha.exp() * self.net(batch["x"]).squeeze(1), wanted))
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()
        if self.global_step % 3 == 0:
            self.target.load_state_dict(self.net.state_dict())
