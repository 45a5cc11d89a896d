"""Runs torch's own distributed tests, from the installed wheel, on the backend "coterie".

    python torchs_suite.py [NAME ...]

It prints a line of JSON that gives each test its outcome: "passed", "skipped", or its error.
"""

import ast
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import types
import unittest
import warnings

MODULE = "torch.testing._internal.distributed.distributed_test"
RANKS = 4
PATIENCE = 60


class InGloosPlace(ast.NodeTransformer):
    """Has the suite ask of Coterie all that it asks of Gloo on CPUs."""

    def visit_FunctionDef(self, node):
        decorators = tuple(map(ast.unparse, node.decorator_list))
        needs_gpu = any(
            each.startswith(("skip_if_no_gpu", "skip_if_lt_x_gpu")) for each in decorators
        )
        if node.name == "test_Backend_enum_class":
            return node
        if needs_gpu and node.name.startswith("test_"):
            node.decorator_list = [ast.parse("unittest.skip('GPU')", mode="eval").body]
        # That one asks for 8 ranks, and its tests use 3.
        node.decorator_list = [
            each for each in node.decorator_list if ast.unparse(each) != "skip_if_small_worldsize"
        ]
        return self.generic_visit(node)

    def visit_Constant(self, node):
        return ast.Constant("coterie") if node.value == "gloo" else node

    def visit_Attribute(self, node):
        return ast.Constant("coterie") if node.attr == "GLOO" else self.generic_visit(node)


def load_suite():
    os.environ.update(BACKEND="coterie", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
    os.environ.update(MASTER_ADDR="127.0.0.1", COTERIE_INTERFACE="lo")
    from torch.testing._internal.common_distributed import DistTestCases

    for backends in DistTestCases.backend_feature.values():
        backends.update({"coterie"} if "gloo" in backends else ())
    DistTestCases.backend_feature["plugin"].add("coterie")

    path = importlib.util.find_spec(MODULE).origin
    with open(path, encoding="utf-8") as file:
        tree = ast.fix_missing_locations(InGloosPlace().visit(ast.parse(file.read())))
    suite = sys.modules[MODULE] = types.ModuleType(MODULE)
    suite.__file__, suite.unittest = path, unittest
    exec(compile(tree, path, "exec"), vars(suite))
    # Its barrier of files polls ten times a second, which would be most of the run.
    suite.time = types.SimpleNamespace(**vars(time))
    suite.time.sleep = lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds)
    return suite


def run_rank(suite, cases, name, rank, folder, report):
    from torch.testing._internal import common_distributed, common_utils

    os.environ["TEMP_DIR"] = folder
    suite.INIT_METHOD = f"file://{folder}/again"
    cases.run_test = lambda self, *_: (common_utils.set_rng_seed(0), getattr(self, name)())
    skips = {each.exit_code for each in common_distributed.TEST_SKIPS.values()}
    try:
        cases._run(rank, name, f"{folder}/store", None)
    except SystemExit as ending:
        report.send("skipped" if ending.code in skips else ending.code or "passed")
    except unittest.SkipTest:
        report.send("skipped")
    except Exception:
        report.send(traceback.format_exc())


def run_test(suite, cases, name):
    if getattr(getattr(cases, name), "__unittest_skip__", False):
        return "skipped"
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/barrier"), os.mkdir(f"{folder}/test_dir")
        ranks = {}
        for rank in range(RANKS):
            outcome, report = context.Pipe(duplex=False)
            arguments = suite, cases, name, rank, folder, report
            ranks[outcome] = context.Process(target=run_rank, args=arguments)
            ranks[outcome].start()
            report.close()
        try:
            return first_trouble(list(ranks)) or "passed"
        finally:
            for process in ranks.values():
                process.kill()
                process.join()


def first_trouble(waiting):
    while waiting:
        ready = multiprocessing.connection.wait(waiting, PATIENCE)
        if not ready:
            return "a rank hangs"
        waiting.remove(ready[0])
        try:
            if (outcome := ready[0].recv()) != "passed":
                return outcome
        except EOFError:
            return "a rank died"
    return None


def main():
    warnings.simplefilter("ignore")
    suite = load_suite()
    # Each rank would otherwise load these anew.
    import torch._dynamo
    import torch.distributed.tensor  # noqa: F401

    from coterie.torch import _backend

    _backend._adapter()
    cases = type("Cases", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    names = sys.argv[1:] or [name for name in dir(cases) if name.startswith("test_")]
    print(json.dumps({name: run_test(suite, cases, name) for name in names}))


if __name__ == "__main__":
    main()
