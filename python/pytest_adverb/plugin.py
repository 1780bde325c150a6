"""The hooks of the plugin. Without `--adverb-nic` none of them does anything.

The NIC enters a process as that starts. So the pytest that the user started runs no test itself: it
starts another under `adverb run` for each NIC, with the same arguments.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from .fabric import NO_FAULTS, AdverbError, Fabric, ask, program


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("adverb", "software RDMA NICs")
    group.addoption(
        "--adverb-nic",
        metavar="NIC,...",
        help="run the tests once on each of these: soft, mlx5, efa, irdma, bnxt_re, qedr",
    )
    group.addoption("--adverb-directory", help="set by the plugin, for the run on one NIC")


# As the first wrapper, it comes before output is captured and before any conftest.py is imported.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    options = early_config.known_args_namespace
    if options.adverb_directory:
        join_fabric(Path(options.adverb_directory))
        early_config.pluginmanager.register(Run(), "adverb-run")
    elif options.adverb_nic is not None and not (options.help or options.version):
        sys.exit(run_on_each(options.adverb_nic, early_config.invocation_params.args))
    yield


@pytest.fixture
def adverb(pytestconfig: pytest.Config) -> Iterator[Fabric]:
    """The test's fabric, which counts its traffic and injects failures."""
    if not pytestconfig.getoption("adverb_directory"):
        pytest.skip("needs --adverb-nic")
    fabric = Fabric()
    yield fabric
    fabric.close()


def run_on_each(names: str, arguments: tuple[str, ...]) -> int:
    """Runs the suite on each NIC, and returns the first status that is not 0."""
    nics = list(dict.fromkeys(name.strip().lower() for name in names.split(",") if name.strip()))
    try:
        check(nics)
    except AdverbError as error:
        raise pytest.UsageError(f"--adverb-nic: {error}") from None
    statuses = {nic: run_on(nic, arguments) for nic in nics}
    outcomes = (f"{nic} {'failed' if status else 'passed'}" for nic, status in statuses.items())
    print("adverb:", ", ".join(outcomes))
    return next(filter(None, statuses.values()), 0)


def check(nics: list[str]) -> None:
    """Refuses a bad name before any test has run."""
    if not nics or "host" in nics:
        raise AdverbError("it takes a list such as soft,mlx5,efa")
    for nic in nics:
        ask("env", "--nic", nic)


def run_on(nic: str, arguments: tuple[str, ...]) -> int:
    with tempfile.TemporaryDirectory(prefix="adverb-pytest-") as directory:
        # A process takes faults later only if it starts with some.
        faults = os.environ.get("ADVERB_FAULT") or NO_FAULTS
        options = ["--nic", nic, "--fault", faults, "--fabric", f"{directory}/fabric"]
        command = [*same_pytest(), f"--adverb-directory={directory}", *arguments]
        status = subprocess.run(
            [program(), "run", *options, "--", *command], check=False
        ).returncode
    return status if status >= 0 else 128 - status


def same_pytest() -> list[str]:
    """The command that starts pytest with this module path. `-m pytest` would add the directory."""
    start = (
        f"import sys; sys.path[:] = {sys.path!r}; import pytest; sys.exit(pytest.console_main())"
    )
    return [sys.executable, "-c", start]


def join_fabric(directory: Path) -> None:
    """Gives this process a fabric and a log of its own. Under xdist, each worker has a pair."""
    home = directory / str(os.getpid())
    home.mkdir()
    os.environ["ADVERB_FABRIC"] = str(home / "fabric")
    os.environ["ADVERB_LOG"] = str(home / "log")


class Run:
    """The hooks of the run on one NIC."""

    def __init__(self) -> None:
        self.nic = os.environ["ADVERB_NIC"]
        self.log = Path(os.environ["ADVERB_LOG"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Where there are several NICs, keeps each from overwriting the others' JUnit report."""
        if "," in config.getoption("adverb_nic") and config.getoption("xmlpath", None):
            path = Path(config.option.xmlpath)
            config.option.xmlpath = str(path.with_stem(f"{path.stem}-{self.nic}"))

    def pytest_report_header(self) -> str:
        return f"adverb: NIC {self.nic}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """adverb gives an explanation only once, until its log is emptied."""
        self.log.write_bytes(b"")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any]:
        report: pytest.TestReport = (yield).get_result()
        if report.failed and (explanations := self.log.read_text(errors="replace")):
            report.sections.append((f"adverb's explanations on {self.nic}", explanations))
