"""Every config key, with its type, default, range and meaning."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from geopo.errors import GeopoError

Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda value: value > 0, "above 0")
NOT_NEGATIVE: Rule = (lambda value: value >= 0, "0 or more")
FRACTION: Rule = (lambda value: 0 <= value <= 1, "between 0 and 1")
POSITIVE_FRACTION: Rule = (lambda value: 0 < value <= 1, "above 0 and at most 1")
BELOW_ONE: Rule = (lambda value: 0 <= value < 1, "0 or more and below 1")


def key(default: Any, meaning: str, rule: Rule | None = None, *, free: bool = False) -> Any:
    """Declares a key. A `free` one may change when a run is resumed."""
    metadata = {"meaning": meaning, "rule": rule, "free": free}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def _check_servers(api_key_env: str, *urls: str) -> None:
    """Even of a server that is not used, since the whole config is saved."""
    if any(urls) or api_key_env != "GEOPO_API_KEY":
        from geopo.remote import check_key_name, check_url

        check_key_name(api_key_env)
        for url in filter(None, urls):
            check_url(url)


@dataclass(frozen=True)
class ModelSettings:
    name: str = key("tiny", "A Hugging Face name, a local folder, `tiny` (random) or `tiny_agent`.")
    overrides: dict[str, Any] = key({}, "Edits to the Hugging Face config.")
    dtype: Literal["auto", "float32", "bfloat16"] = key(
        "auto", "The type to compute in; `auto` is bfloat16 where the accelerator has it."
    )


@dataclass(frozen=True)
class LoraSettings:
    rank: int = key(0, "Train adapters of this rank, and freeze the model; 0 is off.", NOT_NEGATIVE)
    alpha: float = key(32.0, "An adapter's output is scaled by `alpha / rank`.", POSITIVE)
    targets: tuple[Literal["q", "k", "v", "o", "gate", "up", "down"], ...] = key(
        ("q", "k", "v", "o", "gate", "up", "down"), "The matrices of each layer that get one."
    )

    def __post_init__(self) -> None:
        if self.rank and not self.targets:
            raise GeopoError("lora.targets is empty, so nothing would be trained.")


@dataclass(frozen=True)
class DataSettings:
    train: tuple[str, ...] = key((), "Built-in tasks, `tfds:NAME`, `hf:NAME` or paths.")
    eval: tuple[str, ...] = key((), "Held-out sets, named likewise. Empty: none.", free=True)
    weights: tuple[float, ...] = key((), "Each training source's share. Empty: by size.", POSITIVE)
    filter: dict[str, Any] = key({}, "Trains on rows whose column has this value, or one of these.")
    prompt_column: tuple[str, ...] = key((), "The prompt's column, if it has an unusual name.")
    answer_column: tuple[str, ...] = key((), "The answer's column, likewise; `a.b` is nested.")
    completion_column: tuple[str, ...] = key((), "The column of `sft`'s target, likewise.")
    choices_column: tuple[str, ...] = key((), "The column of multiple-choice options, likewise.")

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.train):
            raise GeopoError(
                f"data.weights needs one weight for each of data.train's {len(self.train)} "
                f"sources, not {len(self.weights)}."
            )


@dataclass(frozen=True)
class PromptSettings:
    template: Literal["chat", "base"] = key("chat", "The model's chat template, or plain text.")
    system: str = key("", "A system prompt, for problems that have none of their own.")
    format: str = key("{prompt}", "Text round the problem, which goes in place of `{prompt}`.")
    chat_kwargs: dict[str, Any] = key({}, "For the chat template, such as `enable_thinking`.")
    shots: int = key(0, "Worked examples before each problem.", NOT_NEGATIVE)
    shots_from: str = key("", "The source whose first training problems are those examples.")

    def __post_init__(self) -> None:
        if "{prompt}" not in self.format:
            raise GeopoError("prompt.format needs {prompt} where the problem goes.")
        if self.shots and not self.shots_from:
            raise GeopoError("prompt.shots needs prompt.shots_from, a source of examples.")

    @property
    def next_problem(self) -> str:
        """The text with which a base model would go on from its reply to a problem of its own."""
        if self.template != "base":
            return ""
        opening = self.format.partition("{prompt}")[0].strip().partition("\n")[0]
        return f"\n{opening}" if opening else "\n\n" * bool(self.shots)


@dataclass(frozen=True)
class RewardSettings:
    name: tuple[str, ...] = key(
        ("math",), "A built-in, `judge`, `model:NAME` or `file.py:function`; several are summed."
    )
    weights: tuple[float, ...] = key((), "One for each name. Empty: all 1.")
    watch: tuple[str, ...] = key((), "Rewards that are logged but not trained on.", free=True)
    truncated: Literal["grade", "zero", "missing"] = key(
        "grade", "Whether a truncated response is graded as it stands, scores 0 or is left out."
    )
    overlap: bool = key(True, "Call reward functions on a second thread.", free=True)

    def __post_init__(self) -> None:
        names = [*self.name, *self.watch]
        if not self.name:
            raise GeopoError("reward.name is empty.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise GeopoError(f"reward.name and reward.watch list '{twice[0]}' twice.")
        if self.weights and len(self.weights) != len(self.name):
            raise GeopoError(
                f"reward.weights has {len(self.weights)} values for {len(self.name)} rewards."
            )
        if self.weights and not 0 < sum(map(abs, self.weights)) < float("inf"):
            raise GeopoError("reward.weights must be finite, and not all 0.")


@dataclass(frozen=True)
class JudgeSettings:
    model: str = key("", "The judge: a Hugging Face name or folder, or its name on the server.")
    url: str = key("", "An OpenAI-compatible base URL. Empty: run the judge here.", free=True)
    rubric: str = key(
        "A good response is correct, helpful and harmless, and no longer than it needs to be.",
        "What the judge is told to value.",
    )
    max_tokens: int = key(256, "The most tokens in the judge's reply.", POSITIVE)
    timeout: float = key(60.0, "Seconds for one request.", POSITIVE, free=True)
    retries: int = key(2, "Further tries after a failure or nonsense.", NOT_NEGATIVE, free=True)
    concurrency: int = key(8, "Requests in flight on each host.", POSITIVE, free=True)
    api_key_env: str = key("GEOPO_API_KEY", "The variable that holds the API key.", free=True)

    def __post_init__(self) -> None:
        _check_servers(self.api_key_env, self.url)
        if self.url and not self.model:
            raise GeopoError("judge.url needs judge.model, the model's name on that server.")


@dataclass(frozen=True)
class CodeSettings:
    seconds: float = key(6.0, "The time limit of one test.", POSITIVE)
    memory_mib: int = key(1024, "The memory limit of one test.", POSITIVE)
    runner: str = key("", "`file.py:function`, to run programs in place of bubblewrap.", free=True)


@dataclass(frozen=True)
class EnvironmentSettings:
    name: str = key("", "`search`, `alfworld` or `file.py:Class`. Empty: one turn, and no agent.")
    options: dict[str, Any] = key({}, "Keyword arguments of the environment's class.")
    turns: int = key(
        8,
        "The most turns in an episode. `rollout.max_new_tokens` limits each.",
        (lambda value: 1 <= value <= 1000, "between 1 and 1000"),
    )
    history: int = key(
        -1,
        "How many earlier turns the model sees; -1 is all.",
        (lambda value: value >= -1, "-1 or more"),
    )
    context: int = key(
        0, "An episode ends before its context passes this; 0 is the model's.", NOT_NEGATIVE
    )
    workers: int = key(16, "Processes that step environments, on each host.", POSITIVE, free=True)
    timeout: float = key(60.0, "Seconds for one reset or step.", POSITIVE, free=True)
    overlap: bool = key(
        True,
        "Decode other rows while an environment steps. Off, a run repeats to the last bit.",
        free=True,
    )

    def __post_init__(self) -> None:
        if self.name == "search":
            _check_servers("GEOPO_API_KEY", str(self.options.get("url", "")))


@dataclass(frozen=True)
class GraphSettings:
    branching: tuple[int, ...] = key((2, 5, 4, 2, 2), "Children of a state, by layer.", POSITIVE)
    segment_tokens: int = key(
        0, "The most tokens on one edge; 0 shares out `rollout.max_new_tokens`.", NOT_NEGATIVE
    )
    threshold: float = key(0.92, "κ: the cosine at which two states merge.", POSITIVE_FRACTION)
    pooling: float = key(0.7, "w: the weight of a class's other members in a score.", FRACTION)
    efficiency_weight: float = key(1.0, "λ: the weight of the efficiency advantage.", NOT_NEGATIVE)
    guard: bool = key(True, "Never merge states that have worked out different numbers.")
    embedder: str = key(
        "sentence-transformers/all-MiniLM-L6-v2",
        "A sentence encoder, a decoder pooled at its last token, or `hashing`, which is built in.",
    )
    embedder_url: str = key("", "An OpenAI-compatible server that has the embedder.", free=True)
    embedder_tokens: int = key(4096, "The newest tokens that a decoder embeds.", POSITIVE)
    summariser: str = key("", "A chat model, or `policy`. Empty: embed the path's own text.")
    summariser_url: str = key("", "An OpenAI-compatible server that has the summariser.", free=True)
    summary_tokens: int = key(128, "The most tokens in a summary.", POSITIVE)
    api_key_env: str = key("GEOPO_API_KEY", "The variable with those servers' key.", free=True)

    def __post_init__(self) -> None:
        _check_servers(self.api_key_env, self.embedder_url, self.summariser_url)
        if self.summariser_url and not self.summariser:
            raise GeopoError("graph.summariser_url needs graph.summariser, the model's name there.")


@dataclass(frozen=True)
class RolloutSettings:
    kind: Literal["chain", "tree", "graph"] = key("chain", "The shape that a prompt grows.")
    prompts: int = key(8, "Prompts in a step, over all hosts.", POSITIVE)
    group_size: int = key(8, "Responses to a prompt, for chains.", POSITIVE)
    max_new_tokens: int = key(256, "The most tokens in a response.", POSITIVE)
    temperature: float = key(1.0, "Of sampling, and of every log-probability.", POSITIVE)
    top_k: int = key(0, "Sample from this many likeliest tokens; 0 is all.", NOT_NEGATIVE)
    top_p: float = key(1.0, "Sample from the likeliest tokens of this mass.", POSITIVE_FRACTION)
    token_budget: int = key(
        0,
        "The most tokens sampled for one prompt; 0 is no limit. Chains are added until it is "
        "spent, in place of `group_size`. Trees branch less where they must.",
        NOT_NEGATIVE,
    )
    max_rounds: int = key(4, "The most batches that dynamic sampling draws in a step.", POSITIVE)


@dataclass(frozen=True)
class CreditSettings:
    name: Literal["auto", "group", "tree", "spo", "graphpo"] = key(
        "auto", "The credit rule; `auto` is `group`, `tree` or `graphpo`, by `rollout.kind`."
    )
    unit: Literal["episode", "turn"] = key(
        "episode", "What gets one advantage under `group` credit, in an environment."
    )


@dataclass(frozen=True)
class SamplerSettings:
    cache_tokens: int = key(
        0, "The most tokens in a replica's cache; 0 goes by free memory.", NOT_NEGATIVE, free=True
    )
    max_rows: int = key(
        0,
        "The most rows that a replica decodes at once; 0 goes by device.",
        NOT_NEGATIVE,
        free=True,
    )


@dataclass(frozen=True)
class TrainSettings:
    updates: int = key(1, "Mini-batches in a rollout, each one optimizer update.", POSITIVE)
    epochs: int = key(1, "Passes over those mini-batches.", POSITIVE)
    row_tokens: int = key(
        0,
        "Tokens on a device in one micro-batch; 0 goes by device and prompt length. "
        "A longer path gets a longer row.",
        (
            lambda value: value == 0 or (value >= 16 and value.bit_count() == 1),
            "0, or 16, 32, 64 …",
        ),
        free=True,
    )
    remat: Literal["auto", "full", "light"] = key(
        "auto",
        "The backward pass recomputes whole layers, or only what is not a matmul; "
        "`auto` goes by free memory.",
        free=True,
    )
    token_budget: int = key(
        0, "End the run once it has sampled this many tokens; 0 is never.", NOT_NEGATIVE, free=True
    )
    log_kl: bool = key(False, "Hold π₀ to log KL, even if the loss does not need it.", free=True)


@dataclass(frozen=True)
class OptimizerSettings:
    learning_rate: float = key(1e-6, "The schedule's peak, for AdamW.", NOT_NEGATIVE)
    schedule: Literal["constant", "linear", "cosine"] = key(
        "constant", "How the rate falls after warm-up, until the `steps` that the run began with."
    )
    warmup_steps: int = key(0, "Steps over which the rate rises to its peak.", NOT_NEGATIVE)
    final_fraction: float = key(0.0, "The share of the peak at which a fall ends.", FRACTION)
    b1: float = key(0.9, "Adam's β₁.", BELOW_ONE)
    b2: float = key(0.999, "Adam's β₂.", BELOW_ONE)
    eps: float = key(1e-8, "Adam's ε.", POSITIVE)
    weight_decay: float = key(0.0, "Decoupled decay, of matrices only.", NOT_NEGATIVE)
    clip_norm: float = key(1.0, "The largest global gradient norm; 0 is none.", NOT_NEGATIVE)


@dataclass(frozen=True)
class MeshSettings:
    fsdp: int = key(
        0,
        "Devices that share out the weights; 0 is as many as can, in one TPU slice. "
        "The rest form the data axis.",
        NOT_NEGATIVE,
        free=True,
    )
    tensor: int = key(1, "Devices of one host that split each matmul.", POSITIVE, free=True)
    decode_tensor: int = key(
        0,
        "The same for sampling; 0 is `tensor`, or more for a large model.",
        NOT_NEGATIVE,
        free=True,
    )
    topology: str = key(
        "", "The machine that `geopo plan` assumes, such as `v5e-64` or `h100x8`.", free=True
    )


@dataclass(frozen=True)
class CheckpointSettings:
    every: int = key(
        50, "Save every so many steps, and at the last; 0 is not by step.", NOT_NEGATIVE, free=True
    )
    keep: int = key(
        2, "How many of the newest checkpoints stay; 0 is all.", NOT_NEGATIVE, free=True
    )
    minutes: float = key(
        0.0, "Also save once the last save is this old; 0 is never.", NOT_NEGATIVE, free=True
    )
    milestones: int = key(
        0, "Save every so many steps for good; 0 is never.", NOT_NEGATIVE, free=True
    )
    best: str = key(
        "",
        "A metric, such as `eval/validation/pass@1`, whose highest checkpoint stays. Empty: none.",
        free=True,
    )

    @property
    def saves(self) -> bool:
        return bool(self.every or self.minutes or self.milestones or self.best)


@dataclass(frozen=True)
class EvalSettings:
    every: int = key(
        50,
        "Evaluate at step 0, every so many steps, and at the last; 0 is never.",
        NOT_NEGATIVE,
        free=True,
    )
    problems: int = key(
        0, "The first so many problems of each set; 0 is all.", NOT_NEGATIVE, free=True
    )
    max_new_tokens: int = key(0, "The length limit; 0 is the rollout's.", NOT_NEGATIVE, free=True)
    greedy: bool = key(True, "Give each problem a greedy response.", free=True)
    samples: int = key(
        0,
        "Sampled responses to each problem, for avg@k, pass@k and maj@k.",
        (lambda value: 0 <= value <= 4096, "between 0 and 4096"),
        free=True,
    )
    temperature: float = key(0.7, "Of those samples.", POSITIVE, free=True)
    top_k: int = key(0, "As `rollout.top_k`, for those samples.", NOT_NEGATIVE, free=True)
    top_p: float = key(1.0, "As `rollout.top_p`, likewise.", POSITIVE_FRACTION, free=True)
    reward: str = key(
        "", "A reward whose 1 or more means correct. Empty: the set's own check.", free=True
    )
    win_rate: bool = key(
        False, "Compare with the starting model even without a judge or reward model.", free=True
    )
    sets: dict[str, Any] = key(
        {}, "One set's own values of these keys, as in `eval.sets.aime25.samples`.", free=True
    )

    def __post_init__(self) -> None:
        if not self.greedy and not self.samples:
            raise GeopoError("eval.greedy=False needs eval.samples, or nothing is evaluated.")
        for name in self.sets:
            self.for_set(name)

    def for_set(self, name: str) -> EvalSettings:
        from geopo.schema import build

        own = self.sets.get(name, {})
        if not isinstance(own, dict) or own.keys() & {"every", "sets"}:
            raise GeopoError(f"eval.sets.{name} must hold eval's keys, other than every and sets.")
        return build(vars(self) | own | {"sets": {}}, EvalSettings, "eval.")


@dataclass(frozen=True)
class LogSettings:
    progress: bool = key(True, "Show progress in the terminal.", free=True)
    tensorboard: bool = key(True, "Write the metrics for TensorBoard too.", free=True)
    wandb: str = key("", "A Weights & Biases project to log to. Empty: none.", free=True)
    samples: int = key(4, "Responses kept as samples, from best to worst.", POSITIVE, free=True)
    samples_every: int = key(1, "Steps between samples; 0 is never.", NOT_NEGATIVE, free=True)
    rollouts_every: int = key(
        0, "Steps between whole saved rollouts; 0 is never.", NOT_NEGATIVE, free=True
    )
    profile: tuple[int, ...] = key((), "Steps of which to write a JAX trace.", POSITIVE, free=True)
    graphs: int = key(
        2,
        "Trees or graphs kept at the first and last step, and each evaluation and checkpoint.",
        NOT_NEGATIVE,
        free=True,
    )


@dataclass(frozen=True)
class SweepSettings:
    """Only `geopo sweep` reads these. They are no part of a run's `Settings`."""

    methods: tuple[str, ...] = key(
        (),
        "Objectives, `tree`, `graphpo`, `file.py:function` or labels of `sweep.overrides`. "
        "The others are compared with the first. Empty: the config's own.",
        free=True,
    )
    seeds: tuple[int, ...] = key((), "Empty: `seed` alone.", NOT_NEGATIVE, free=True)
    settings: dict[str, Any] = key(
        {}, "Values to try, by key, as in `sweep.settings.optimizer.learning_rate`.", free=True
    )
    overrides: dict[str, Any] = key(
        {}, "One method's own keys, as in `sweep.overrides.gopo.objective.mu`.", free=True
    )
    metric: str = key(
        "", "What the table ranks by, highest first. Empty: the first set's score.", free=True
    )


@dataclass(frozen=True)
class Settings:
    seed: int = key(0, "Seeds the order of the data, the samples and a random model.", NOT_NEGATIVE)
    steps: int = key(100, "Rollouts, each with its updates.", NOT_NEGATIVE, free=True)
    init_from: str = key("", "`RUN` or `RUN@STEP`, whose weights a new run starts from.")
    objective: dict[str, Any] = key({"name": "grpo"}, "The loss's `name` and its parameters.")
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    data: DataSettings = field(default_factory=DataSettings)
    prompt: PromptSettings = field(default_factory=PromptSettings)
    reward: RewardSettings = field(default_factory=RewardSettings)
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    code: CodeSettings = field(default_factory=CodeSettings)
    environment: EnvironmentSettings = field(default_factory=EnvironmentSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    graph: GraphSettings = field(default_factory=GraphSettings)
    credit: CreditSettings = field(default_factory=CreditSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    sampler: SamplerSettings = field(default_factory=SamplerSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    log: LogSettings = field(default_factory=LogSettings)

    @property
    def branching(self) -> tuple[int, ...]:
        """Children of a node, by layer. Chains are a tree of one layer, and turns are layers."""
        given = (self.rollout.group_size,) if self.rollout.kind == "chain" else self.graph.branching
        turns = self.environment.turns
        return (*given, *[1] * turns)[:turns] if self.environment.name else given

    @property
    def segment_tokens(self) -> int:
        if self.environment.name:
            return self.rollout.max_new_tokens
        given = 0 if self.rollout.kind == "chain" else self.graph.segment_tokens
        return given or -(-self.rollout.max_new_tokens // len(self.branching))

    @property
    def response_tokens(self) -> int:
        """The length limit of a response, or of a turn. A tree's own segment length sets it."""
        if self.rollout.kind != "chain" and self.graph.segment_tokens and not self.environment.name:
            return self.graph.segment_tokens * len(self.branching)
        return self.rollout.max_new_tokens
