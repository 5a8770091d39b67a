"""Install the bundle that this file is in, without a network, and run everything that one GPU can show.

It leaves Python's environment as it is: the wheels go into a scratch folder. `--rehearse` runs the same steps on the
CPU, at small size.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[2]
SECONDS = 9 * 60 + 45
SECONDS_FOR_TIMING = 5 * 60


class Step:
    """A command that runs in the background, with its output in a log."""

    def __init__(self, name, arguments, out, environment):
        self.name, self.log, self.started = name, out / f"{name}.log", time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=BUNDLE,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def passes(self, deadline, shown):
        """Wait for it until `deadline`, and print the verdict and the last `shown` lines, or more after a failure."""
        try:
            status = self.process.wait(deadline and max(deadline - time.monotonic(), 0))
            verdict = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            verdict = "FAILED for lack of time"
        lines = self.log.read_text(errors="replace").splitlines()[-shown if verdict == "passed" else -60 :]
        print(f"== {self.name}: {verdict}, {time.monotonic() - self.started:.0f} s", *lines, sep="\n", flush=True)
        return verdict == "passed"


def installed_environment(prefix):
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": str(prefix)})
    paths = [site, *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(paths), "PATH": f"{prefix}/bin{os.pathsep}{os.environ['PATH']}"}
    return os.environ | own | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def gpu_test_files():
    """Named one by one, since collecting the others needs packages that the image lacks."""
    return [path for path in sorted(BUNDLE.glob("tests/**/test_*.py")) if re.search(r"mark\.gpu\b", path.read_text())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small size, and with no time limit")
    parser.add_argument("--out", type=Path, help="the folder for each step's log; by default a new one")
    options = parser.parse_args()
    out = (options.out or Path(tempfile.mkdtemp(prefix="harness-gpu-check-"))).resolve()
    out.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    end = None if options.rehearse else started + SECONDS - 10
    device = "cpu" if options.rehearse else "cuda"

    with tempfile.TemporaryDirectory() as scratch:
        environment = installed_environment(Path(scratch, "prefix"))

        def start(name, *arguments):
            return Step(name, arguments, out, environment)

        (wheel,) = BUNDLE.glob("lightning_harness-*.whl")
        pip = ["-m", "pip", "install", "--no-index", "--find-links", BUNDLE, "--no-warn-script-location"]
        if not start("install", *pip, "--prefix", Path(scratch, "prefix"), f"{wheel}[video]").passes(end, 1):
            return 1

        workers = min(os.cpu_count() // 2, 6)
        tests = ["-m", "gpu", "--spawn", "-q", "-n", workers, "--tb=short", "-raP", "--durations=10"]
        tests += ["--rehearse"] * options.rehearse
        quickstart = [f"output_dir={scratch}/quickstart", f"trainer.accelerator={device}", "trainer.devices=1"]
        quickstart += ["plugins.distvae.size=1"]
        if options.rehearse:
            quickstart += ["trainer.max_steps=20", "stages.vae.trainer.max_steps=20"]
        side_by_side = {
            start("doctor", "-m", "harness", "doctor", f"output_dir={scratch}", f"trainer.accelerator={device}"): 20,
            start("quickstart", "-m", "harness", "run", "quickstart", *quickstart): 1,
            start("tests", "-m", "pytest", *tests, "--basetemp", Path(scratch, "tests"), *gpu_test_files()): 12,
        }
        passed = [step.passes(end and end - SECONDS_FOR_TIMING, shown) for step, shown in side_by_side.items()]
        # Each is alone on the GPU, since it is timed.
        for name, shown in (("rate", 4), ("wan", 5)):
            passed.append(
                start(name, "-m", f"tests.gpu.{name}", f"{scratch}/{name}", "--device", device).passes(end, shown)
            )

    print(f"{sum(passed)} of {len(passed)} steps passed in {time.monotonic() - started:.0f} s. Logs: {out}")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
