"""The training loop that both networks share: seeded, resumable, on a CPU or a GPU."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHECKPOINT_STEPS = 500
WARMUP_STEPS = 200
DECAY_FRACTION = 0.7  # of all steps, over which the learning rate falls to 0
MOMENTUM, NEWTON_SCHULZ = 0.95, (3.4445, -4.775, 2.0315)


def build_parser(description, step_count, learning_rate, scene_count):
    """Return a parser with the options common to both networks, and the given defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", type=Path, help="for the examples, the checkpoint and the ONNX graph")
    parser.add_argument("--crops", type=Path, nargs="*", default=[], help="directories of outlined real crops")
    parser.add_argument("--steps", type=int, default=step_count)
    parser.add_argument("--rate", type=float, default=learning_rate, help="the peak learning rate")
    parser.add_argument("--scenes", type=int, default=scene_count, help="the number of rendered scenes")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def map_in_processes(function, arguments):
    """Return `function` applied to each of `arguments`, in a pool of processes."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=cv2.setNumThreads, initargs=(1,)) as pool:
        return list(pool.map(function, arguments, chunksize=1 + len(arguments) // 200))


class Muon:
    """Orthogonalised momentum (Jordan et al. 2024) for hidden weights, and Adam for the other parameters.

    PyTorch's own Muon uses 16-bit floats, which most CPUs emulate.
    """

    def __init__(self, hidden, other_parameters, weight_decay):
        self.rate = torch.zeros((), device=DEVICE)
        self.hidden, self.weight_decay = hidden, weight_decay
        self.velocities = [torch.zeros_like(weight) for weight in hidden]
        is_gpu = DEVICE.type == "cuda"
        self.adam = torch.optim.Adam(other_parameters, lr=self.rate, capturable=is_gpu, foreach=is_gpu)

    @torch.no_grad()
    def step(self):
        """Update the parameters, orthogonalising by five Newton-Schulz iterations."""
        a, b, c = NEWTON_SCHULZ
        for weight, velocity in zip(self.hidden, self.velocities, strict=True):
            update = weight.grad.lerp(velocity.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
            update = update / (update.norm() + 1e-12)
            for _ in range(5):
                gram = update @ update.T
                update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=b, alpha=c), update, beta=a)
            # Scaled to the size of Adam's steps, so that one learning rate serves both.
            update = 0.2 * max(update.shape) ** 0.5 * update.view(weight.shape)
            weight -= self.rate * (update + self.weight_decay * weight)
        self.adam.step()


def run_training(network, output_layers, loss_functions, arguments, weight_decay):
    """Minimise the losses, in rotation. Each draws its own batch, and returns a vector that is summed."""
    torch.set_flush_denormal(True)  # no sooner: it crashes the KDTree that the examples use
    outputs = {parameter for layer in output_layers for parameter in layer.parameters()}
    hidden = [parameter for parameter in network.parameters() if parameter.ndim > 1 and parameter not in outputs]
    other_parameters = [parameter for parameter in network.parameters() if parameter.ndim == 1 or parameter in outputs]
    optimizer = Muon(hidden, other_parameters, weight_decay)
    checkpoint, first_step = arguments.directory / "checkpoint.pt", 0
    if checkpoint.exists():
        first_step, weights, optimizer.velocities, adam_state = torch.load(checkpoint, DEVICE)
        network.load_state_dict(weights)
        optimizer.adam.load_state_dict(adam_state)
        optimizer.adam.param_groups[0]["lr"] = optimizer.rate
    steps = {function: compile_step(network, function, optimizer) for function in dict.fromkeys(loss_functions)}
    start_time, loss_sum = time.perf_counter(), 0
    for step in range(first_step, arguments.steps):
        if step % CHECKPOINT_STEPS == 0:
            torch.manual_seed(arguments.seed * 10**6 + step)
        decay = (1 - step / arguments.steps) / DECAY_FRACTION
        optimizer.rate.fill_(arguments.rate * min((step + 1) / WARMUP_STEPS, 1, decay))
        loss_sum = loss_sum + steps[loss_functions[step % len(loss_functions)]]()
        if (step + 1) % CHECKPOINT_STEPS == 0 or step + 1 == arguments.steps:
            state = step + 1, network.state_dict(), optimizer.velocities, optimizer.adam.state_dict()
            torch.save(state, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            mean_losses = (loss_sum / (step % CHECKPOINT_STEPS + 1)).cpu().numpy().round(4)
            print(step + 1, mean_losses, f"{time.perf_counter() - start_time:.0f} s", flush=True)
            loss_sum = 0
    network.eval()


def compile_step(network, loss_function, optimizer):
    """Return a function that takes one step. On a GPU it replays a CUDA graph, since launches take most time."""

    def take_step():
        network.zero_grad(set_to_none=False)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda", cache_enabled=False):
            losses = loss_function()
        losses.sum().backward()
        optimizer.step()
        return losses.detach()

    if DEVICE.type != "cuda":
        return take_step
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # at a learning rate of 0
            take_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        losses = take_step()

    def replay_step():
        graph.replay()
        return losses

    return replay_step


def export_graph(network, window, output_names, path):
    """Write the forward pass as ONNX, for any batch size and window size."""
    network = network.cpu().to(memory_format=torch.contiguous_format)
    axes = {"windows": {0: "count", 2: "height", 3: "width"}}
    options = {"input_names": ["windows"], "output_names": output_names, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(network, window.cpu(), str(path), dynamo=False, **options)
