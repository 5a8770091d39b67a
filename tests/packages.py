"""Plugin packages that are installed for one test only."""

import subprocess
import sys
from multiprocessing import get_context

import pytest


def install(project, site):
    """Build `project` and install it into the folder `site`, with no index and no change to the environment."""
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, project], check=True)


def offer(site, package, name, target, group="harness.plugins"):
    """Write what installing a package with one entry point would leave in `site`."""
    record = site / f"{package.replace('-', '_')}-1.2.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")


def run_own_tests(project, scratch):
    """The exit status of pytest on a package's tests, in a fork that has the slow imports behind it."""
    arguments = ["-q", "-p", "no:cacheprovider", "-p", "no:xdist", f"--basetemp={scratch}", str(project)]
    process = get_context("fork").Process(target=lambda: sys.exit(pytest.main(arguments)))
    process.start()
    process.join()
    return process.exitcode
