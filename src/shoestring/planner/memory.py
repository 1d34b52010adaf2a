"""What a plan costs in GPU memory, RAM and disk.

Weights and optimizer state take what their shapes say, wherever the plan puts them. The rest is working memory, whose
peak `ActivationMemory` finds by adding up what the engine holds at each moment of a step that could be the worst.
"""

import math
from collections import Counter
from dataclasses import dataclass

from shoestring.planner.hardware import COSTS
from shoestring.planner.plan import DISK_STAGING_BYTES, DTYPES, FP32_BYTES, Plan
from shoestring.planner.profile import Workload

_MIB = 2**20
CHECKPOINT_FILE_BYTES = 128 * _MIB  # A file is larger only if one tensor is.
_COMPILER_BYTES = 250 * _MIB
_ALLOCATOR_SLACK = 1.1
_HEAP_HOLES = 1.1  # A heap that is kept has holes between its blocks.
_BACKWARD_GROWTH = 0.3  # The gradients of a plain block's activations take this share of what it has saved.
_UPDATE_TEMPORARIES = 16  # The plain update makes so many fp32 tensors of a slice's size.
_WINDOW_LAYERS = 3  # The prefetch window holds the previous layer, the current one and the next.
_HIDDEN_STATES_IN_USE = 3  # A layer's input and its output or gradient exist beside one rearranged copy.


@dataclass(frozen=True)
class MemoryEstimate:
    """The peak bytes in each tier, by what they hold."""

    gpu: dict[str, int]
    host: dict[str, int]
    disk: dict[str, int]

    @property
    def gpu_bytes(self) -> int:
        return sum(self.gpu.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    @property
    def disk_bytes(self) -> int:
        return sum(self.disk.values())


def memory(workload: Workload, plan: Plan) -> MemoryEstimate:
    """Returns the memory of the fullest GPU, and the RAM and disk of all the workers on one machine."""
    stages = [_worker_memory(stage, plan) for stage in workload.per_stage]
    local_size = workload.parallel_dims.local_size
    if local_size < len(stages):  # This machine may get any part of the pipeline.
        local_workers = [max(stages, key=lambda stage: stage.host_bytes + stage.disk_bytes)] * local_size
    else:
        local_workers = [stages[rank % len(stages)] for rank in range(local_size)]

    host = Counter[str]()
    disk = Counter[str]()
    for worker in local_workers:
        host.update(worker.host)
        disk.update(worker.disk)

    largest_tensor_bytes = max(group.largest_tensor for group in workload.param_groups) * workload.stored_value_bytes
    file_bytes = max(min(CHECKPOINT_FILE_BYTES, workload.weight_bytes), largest_tensor_bytes)
    # Saving comes between steps, so it can use the RAM that a step works in.
    saving_bytes = _files_held_while_saving(workload, plan, bool(disk)) * file_bytes - host["working memory"]
    # Workers load one after another, and before any state is made. So the last to load can use what it will hold later.
    not_yet_held_bytes = local_workers[-1].host_bytes - local_workers[-1].host["program"]
    loading_bytes = workload.model.loaded_at_once * workload.stored_value_bytes + file_bytes - not_yet_held_bytes
    host["loading and saving"] = max(saving_bytes, loading_bytes)

    fullest = max(stages, key=lambda stage: stage.gpu_bytes)
    return MemoryEstimate(fullest.gpu, _positive(host), dict(disk))


def reusable_bytes(workload: Workload, plan: Plan, host_budget_bytes: int) -> int:
    """Returns what a worker on a CPU may keep of the memory that its steps free: about what the plan lets it grow by.

    It is nothing unless the budget has half of that to spare, since holes in the heap can take a step past the plan.
    """
    if plan.backend.has_own_memory or plan.uses_disk:
        return 0
    needed = memory(workload, plan)
    workers = workload.parallel_dims.local_size
    growth_bytes = needed.host.get("working memory", 0) // workers
    growth_bytes += COSTS[plan.device].kernel_cache_bytes
    if plan.uses_compiler:
        growth_bytes += _COMPILER_BYTES
    if needed.host_bytes + growth_bytes * workers // 2 > host_budget_bytes:
        return 0
    return int(_HEAP_HOLES * growth_bytes)


class ActivationMemory:
    """The device memory that one worker's step takes beyond its resident weights and optimizer state.

    Layers are numbered as in the engine: 0 is the embedding, 1 is the first block, and the head is last. Every method
    returns bytes.
    """

    def __init__(self, stage: Workload, plan: Plan) -> None:
        model = stage.model
        self._stage = stage
        self._model = model
        self._plan = plan

        # These are the bytes of one value. Weights, their gradients and hidden states share the working type.
        self._working_size = plan.working_dtype(plan.stored_dtype).itemsize
        self._compute_size = DTYPES[plan.compute].itemsize
        self._is_all_bf16 = self._working_size < FP32_BYTES
        # A weight needs a working copy if it is stored as a shard, and another if it is stored in a narrower type.
        self._gathered_size = stage.stored_value_bytes if plan.sharded else 0
        self._widened_size = self._working_size if self._working_size > stage.stored_value_bytes else 0
        self._copy_size = self._gathered_size + self._widened_size
        # Replicas reduce a layer's gradient during the next layer's backward, so its update comes one layer late.
        self._update_lag = 1 if plan.replicas > 1 else 0

        self._microbatch_tokens = plan.micro_rows * plan.seq_len
        self._microbatch_input = self._microbatch_tokens * model.width * self._working_size
        self.group_input = min(stage.batch.rows, plan.group_rows) * plan.seq_len * model.width * self._working_size
        self._has_several_microbatches = stage.batch.rows > plan.micro_rows

        # Optimizer in backward frees each gradient at once. In these cases all of them exist together instead.
        has_several_groups = stage.batch.rows > plan.group_rows
        waits_for_norm = stage.clips_by_model and not plan.offloads_gradients
        is_pipelined = stage.parallel_dims.stages > 1
        self._holds_all_gradients = has_several_groups or waits_for_norm or is_pipelined or not plan.layerwise

        # What a fused transformer block saves follows from its shapes. Any other was measured on a tiny model.
        is_transformer = model.heads > 0 and not model.structure.bridge
        compiler_fuses = plan.compiles_blocks and plan.backend.fuses_block_activations
        self._is_fused = compiler_fuses and self._is_all_bf16 and is_transformer

        # A hybrid's blocks differ. The mean counts for all that are kept, and the largest for the one that is running.
        block_kinds = Counter(zip(model.block_widths, model.block_scans, strict=True))
        saved = {kind: self._saved_by_block(*kind) for kind in block_kinds}
        self._mean_saved = sum(saved[kind] * count for kind, count in block_kinds.items()) / block_kinds.total()
        self._largest_saved = max(saved.values())

        # For each layer, this is what comes to the device for its compute, and what comes for its update.
        self._fetched_weights = [size // plan.shards for size in stage.offloaded_weight_bytes(plan.offloaded_weights)]
        self._fetched_states = [size // plan.shards for size in stage.offloaded_state_bytes(plan.offloaded_states)]
        if plan.offloads_gradients:
            for layer, group in enumerate(stage.param_groups):
                self._fetched_states[layer] += FP32_BYTES * group.trained
        # A tied head fetches the embedding's table again, if that is offloaded.
        self._fetched_tied_table = model.tied_parameters * stage.stored_value_bytes if self._fetched_weights[0] else 0

    def peak_bytes(self) -> int:
        """The worst moment of a training step is the head, some block's backward, or the embedding's update."""
        if not self._stage.trains:
            return int(_ALLOCATOR_SLACK * self._while_evaluating())
        block_layers = range(1, len(self._stage.param_groups) - 1)
        worst_moment = max(self._at_head(), self._at_embedding(), *map(self._at_block, block_layers))
        return int(_ALLOCATOR_SLACK * (worst_moment + self._throughout()))

    def _while_evaluating(self) -> float:
        largest_group = max(group.parameters for group in self._stage.param_groups)
        working_copies = largest_group * (_WINDOW_LAYERS * self._gathered_size + 2 * self._widened_size)
        at_block = self._largest_saved + working_copies
        at_head = self._logits() + self._head_weights()
        fetched_weights = sum(sorted(self._fetched_weights)[-_WINDOW_LAYERS:])
        hidden_states = _HIDDEN_STATES_IN_USE * self.group_input
        whole_model_copy = 0 if self._plan.layerwise else self._stage.used_parameters * self._copy_size
        return max(at_head, at_block) + fetched_weights + hidden_states + self._masks() + whole_model_copy

    def _at_head(self) -> float:
        parameters = self._model.head_parameters
        has_several_chunks = self._has_several_microbatches or self._plan.head_tokens < self._microbatch_tokens
        new_gradient = parameters * self._working_size

        # Three moments follow one another. The logits exist with their gradient. Then that gradient makes the weight's.
        # Then, if there are several chunks, the first two gradients of the weight meet to be summed.
        at_loss = self._logits()
        at_weight_gradient = self._logits() / 2 + new_gradient
        at_first_sum = 2 * new_gradient if has_several_chunks else 0
        temporaries = max(at_loss, at_weight_gradient, at_first_sum, self._start_of_reduction(-1))

        saved = self._saved_activations(self._model.blocks)
        gradient_sum = self._gradient_sum(parameters) if has_several_chunks else 0
        hidden_states = _HIDDEN_STATES_IN_USE * self._microbatch_input
        fetched = sum(self._fetched_weights[-2:]) + self._fetched_states[-1]
        weights = self._head_weights() + self._gathered(-2)
        return saved + weights + temporaries + gradient_sum + hidden_states + fetched

    def _at_block(self, layer: int) -> float:
        group = self._stage.param_groups[layer]
        during_backward = self._block_temporaries(layer) + self._reduction_in_flight(layer + 1)
        temporaries = max(during_backward, self._start_of_reduction(layer))
        gradient_sum = self._gradient_sum(group.trained) if self._has_several_microbatches else 0
        # The head's part of a tied table's gradient waits for the embedding's part.
        tied_gradient = self._gradient_sum(self._model.tied_parameters)

        updated_layer = layer + self._update_lag
        fetched_weights = sum(self._fetched_weights[layer - 1 : updated_layer + 2])
        if layer == self._model.blocks:  # The head was the previous layer.
            fetched_weights += self._fetched_tied_table
        # The state of the layer updated before is still being written back. Only the embedding's is fetched ahead.
        fetched_states = sum(self._fetched_states[updated_layer : updated_layer + 2])
        if layer == 1:
            fetched_states += self._fetched_states[0]
        working_copies = self._widened(layer) + sum(map(self._gathered, (layer - 1, layer, layer + 1)))
        if self._plan.sharded:  # FSDP frees the previous layer's widened copy only with its gathered one.
            working_copies += self._widened(layer + 1)

        gradients = gradient_sum + tied_gradient
        window = fetched_weights + fetched_states + working_copies
        return self._saved_activations(layer) + temporaries + gradients + window

    def _block_temporaries(self, layer: int) -> float:
        """What one micro-batch's backward through the block makes and frees again."""
        new_gradient = self._stage.param_groups[layer].trained * self._working_size
        is_recomputed = layer <= self._plan.recomputed_blocks
        recomputed = self._largest_saved if is_recomputed else 0
        if not self._is_fused:
            activation_gradients = _BACKWARD_GROWTH * self._largest_saved
            return recomputed + activation_gradients + new_gradient

        # A compiled block frees its activations as it makes the weights' gradients, so the peak is at one of its ends.
        widest_activation = self._microbatch_tokens * self._model.compiled_inner_width * self._compute_size
        at_start = recomputed + widest_activation if recomputed else 0.4 * widest_activation
        previous_gradient = new_gradient if self._has_several_microbatches else 0
        at_end = new_gradient + previous_gradient + widest_activation / 3
        return max(at_start, at_end)

    def _at_embedding(self) -> float:
        group = self._stage.param_groups[0]
        gradient_sum = self._gradient_sum(group.trained)
        reduction = max(self._reduction_in_flight(1), self._start_of_reduction(0))
        hidden_states = _HIDDEN_STATES_IN_USE * self._microbatch_input
        layers = 2 + self._update_lag
        fetched = sum(self._fetched_weights[:layers]) + sum(self._fetched_states[:layers])
        working_copies = self._widened(0) + self._gathered(0) + self._gathered(1)
        return self._saved_activations(0) + gradient_sum + reduction + hidden_states + fetched + working_copies

    def _throughout(self) -> float:
        """What is held at every moment of a training step."""
        stage, plan = self._stage, self._plan
        all_gradients = 0.0
        if self._holds_all_gradients:
            all_gradients = FP32_BYTES * stage.trained_parameters * stage.active_share

        # A pipeline's last stage has its own copy of a tied table and its gradient, and a message for each.
        tied_copy = 0
        if stage.parallel_dims.stages > 1 and not stage.param_groups[0].parameters:
            tied_copy = 2 * self._model.tied_parameters * (self._working_size + FP32_BYTES)

        # A model that cannot be split makes all its working copies, and all of a micro-batch's gradients, at once.
        whole_model = 0
        if not plan.layerwise:
            new_gradient_size = self._working_size if self._has_several_microbatches else 0
            whole_model = stage.used_parameters * (new_gradient_size + self._copy_size)

        update_temporaries = 0
        if not self._is_fused:
            update_temporaries = _UPDATE_TEMPORARIES * plan.backend.update_slice_values * FP32_BYTES
        return all_gradients + tied_copy + whole_model + update_temporaries + COSTS[plan.device].workspace_bytes

    def _saved_activations(self, blocks: int) -> float:
        """What the first `blocks` blocks hold for their backward, with the hidden states that pass between them."""
        plan = self._plan
        # The current block's input and the next one's are on the device even if inputs are offloaded.
        saved_inputs = max(min(2, blocks), blocks - plan.offloaded_inputs)
        passing_states = 1 if self._is_fused else 2
        hidden_states = (saved_inputs + passing_states) * self.group_input

        # Under activation checkpointing a block keeps only its input, which is counted above.
        kept_blocks = max(0, blocks - plan.recomputed_blocks)
        inside_blocks = kept_blocks * plan.microbatches_per_group * (self._mean_saved - self._microbatch_input)
        return self._stage.groups_in_flight * (inside_blocks + hidden_states + self._masks())

    def _masks(self) -> int:
        """The attention masks of a micro-batch group, which all its blocks share."""
        plan = self._plan
        if plan.attention == "flex":
            return 0
        token_pairs = plan.microbatches_per_group * self._microbatch_tokens * plan.seq_len
        if self._model.builds_scores:  # The mask is added to the scores, so it has their type.
            return token_pairs * self._compute_size
        return token_pairs if self._stage.batch.packed else 0

    def _logits(self) -> int:
        """One chunk's logits, with their gradient and the temporaries of the loss."""
        plan = self._plan
        count = min(plan.head_tokens, self._microbatch_tokens) * self._model.vocabulary
        copies = 4 if self._model.caps_logits else 2  # Capping keeps one more copy, and makes one more gradient.
        in_compute_type = copies * count * self._compute_size
        if plan.compiles_update:
            return in_compute_type
        one_fp32_copy = count * FP32_BYTES
        if plan.backend.widens_in_kernel:  # The log-probabilities and two gradients are whole and in fp32.
            return 3 * one_fp32_copy
        return in_compute_type + one_fp32_copy  # The loss takes slices, and keeps only their log-probabilities.

    def _head_weights(self) -> int:
        autocast_size = self._compute_size if self._plan.autocasts else 0
        return self._model.head_parameters * (autocast_size + self._copy_size) + self._fetched_tied_table

    def _gathered(self, layer: int) -> int:
        """A layer's weights, gathered from the shards."""
        return self._stage.param_groups[layer].parameters * self._gathered_size

    def _widened(self, layer: int) -> int:
        """A layer's weights in fp32, where they are stored in bf16 but not computed with in it."""
        return self._stage.param_groups[layer].parameters * self._widened_size

    def _start_of_reduction(self, layer: int) -> int:
        """A layer's whole gradient is cast to the working type, and copied into the buffer that replicas reduce."""
        if self._plan.replicas == 1:
            return 0
        is_cloned = self._plan.sharded and self._plan.backend.process_group_backend == "gloo"
        copies = 3 if is_cloned else 2  # gloo's reduce-scatter works on a clone of that buffer.
        return copies * self._stage.param_groups[layer].trained * self._working_size

    def _reduction_in_flight(self, layer: int) -> float:
        """The buffers in which a layer's gradient is reduced while the next layer's backward runs."""
        plan = self._plan
        if plan.replicas == 1:
            return 0
        sent = self._stage.param_groups[layer].trained * self._working_size
        own_shard = sent / plan.shards if plan.sharded else 0
        return sent + own_shard

    def _gradient_sum(self, parameters: int) -> int:
        """A sum of gradients in fp32, unless `_throughout` has counted it."""
        return 0 if self._holds_all_gradients else FP32_BYTES * parameters

    def _saved_by_block(self, matrix_widths: float, scans: int) -> float:
        """What a block saves for one micro-batch's backward."""
        model, plan = self._model, self._plan
        if self._is_fused:
            per_token: float = model.compiled_saved_width * self._compute_size
        else:
            per_token = matrix_widths * self._saved_per_matrix_value()
        per_token += self._saved_by_attention_per_token()

        autocast_weights = 0.0
        if plan.autocasts:
            autocast_weights = self._compute_size * model.block_parameters_per_token / model.blocks
        return self._microbatch_tokens * per_token + scans * self._saved_by_scan() + autocast_weights

    def _saved_per_matrix_value(self) -> float:
        structure = self._model.structure
        if self._is_all_bf16:
            return structure.saved_bytes_half
        if self._plan.autocasts:  # About a third of what is saved, such as the norms' inputs, stays in fp32.
            return (2 * structure.saved_bytes_half + structure.saved_bytes_fp32) / 3
        return structure.saved_bytes_fp32

    def _saved_by_attention_per_token(self) -> int:
        """What attention saves beyond what a fused kernel would."""
        model, plan = self._model, self._plan
        is_default = plan.attention == "default"
        total = 0

        dropout_builds_scores = model.drops_attention and not plan.backend.has_fused_attention_dropout
        if (model.builds_scores and is_default) or dropout_builds_scores:
            # The softmax is kept in fp32 and in the compute type. Dropout adds its mask and its result.
            compute_copies = 3 if model.drops_attention else 1
            total += plan.seq_len * model.heads * (FP32_BYTES + compute_copies * self._compute_size)
        if self._stage.batch.packed and is_default:  # SDPA turns the mask into the compute type, and keeps that.
            total += plan.seq_len * self._compute_size
        if plan.repeats_kv:  # Keys and values are kept once for each query head.
            total += 2 * model.width * self._compute_size
        if plan.attention == "documents":  # Short documents are attended in fp32.
            total += 2 * model.width * (FP32_BYTES - self._compute_size)
        return total

    def _saved_by_scan(self) -> float:
        """What a scan layer, such as Mamba's, saves for one micro-batch. It pads each row to whole chunks."""
        structure, plan = self._model.structure, self._plan
        if not structure.scan_chunk_tokens:
            return 0
        padded_tokens = math.ceil(plan.seq_len / structure.scan_chunk_tokens) * structure.scan_chunk_tokens
        per_token = structure.scan_bytes_half if self._is_all_bf16 else structure.scan_bytes_fp32
        return plan.micro_rows * padded_tokens * per_token


def _worker_memory(stage: Workload, plan: Plan) -> MemoryEstimate:
    costs = COSTS[plan.device]
    activations = ActivationMemory(stage, plan)

    def bytes_of(weights: int, states: int, inputs: int) -> Counter[str]:
        """Takes counts of the kind that a plan has."""
        return Counter(
            {
                "weights": sum(stage.offloaded_weight_bytes(weights)) // plan.shards,
                "optimizer state": sum(stage.offloaded_state_bytes(states)) // plan.shards,
                "block inputs": min(inputs, stage.model.blocks) * activations.group_input * stage.groups_in_flight,
            }
        )

    all_groups = len(stage.param_groups)
    everything = bytes_of(all_groups, all_groups, 0)  # Inputs that stay on the device are part of its working memory.
    offloaded = bytes_of(plan.offloaded_weights, plan.offloaded_states, plan.offloaded_inputs)
    on_disk = bytes_of(plan.weights_on_disk, plan.states_on_disk, plan.inputs_on_disk)

    on_device = everything - offloaded
    on_device["working memory"] = activations.peak_bytes()

    off_device = offloaded.copy()
    off_device["weights"] += stage.model.idle_parameters * stage.stored_value_bytes
    if plan.offloads_gradients:
        off_device["gradients"] = FP32_BYTES * stage.trained_parameters // plan.shards
    off_device["replica sync"] = stage.exchange_bytes
    off_device["program"] = costs.process_bytes
    if plan.uses_compiler:
        off_device["program"] += _COMPILER_BYTES
    if plan.compute == "bf16" and stage.caches_kernels:
        off_device["program"] += costs.kernel_cache_bytes

    if not plan.backend.has_own_memory:
        return MemoryEstimate({}, _positive(on_device + off_device - on_disk), _positive(on_disk))
    on_device["CUDA"] = costs.context_bytes
    if on_disk.total():
        off_device["program"] += DISK_STAGING_BYTES
    return MemoryEstimate(_positive(on_device), _positive(off_device - on_disk), _positive(on_disk))


def _files_held_while_saving(workload: Workload, plan: Plan, reads_disk: bool) -> int:
    """A checkpoint is written a file at a time. Tensors that are not in RAM take as much again on their way there."""
    if not workload.trains:
        return 0
    files = 1
    if reads_disk:
        files += 1
    if plan.backend.has_own_memory:
        files += 1
    return files


def _positive(parts: Counter[str]) -> dict[str, int]:
    return {name: size for name, size in parts.items() if size > 0}
