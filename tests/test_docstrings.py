"""Every public name says what it takes and gives, and has an example that runs by itself."""

import doctest
import inspect
import re

import pytest

import softdp

MODULES = [softdp, softdp.continuous, softdp.irl, softdp.plot, softdp.problems]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("name", [name for name in PUBLIC if not inspect.isclass(PUBLIC[name])])
def test_a_function_describes_its_arguments_and_result(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    described = re.findall(r"^    \**(\w+): ", text.partition("Args:")[2], re.M)
    assert set(signature.parameters) <= set(described)
    assert "Returns:" in text or signature.return_annotation is None


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_print_what_is_shown(name, new_user):
    assert ">>>" in PUBLIC[name].__doc__
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        assert runner.run(example).failed == 0
