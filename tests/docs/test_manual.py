"""The manual's commands, samples and links agree with the code."""

import ast
import functools
import re
import shlex
from importlib import import_module
from inspect import signature

import pytest
import yaml
from markdown_it import MarkdownIt
from PIL import Image

from docs.generate_api import PACKAGES, PAGE_PATH, PROGRAM_MODULES, load_commands, render_page
from siglip_eval.core.config import load_config
from siglip_eval.data.poolfile import PoolConfig
from siglip_eval.tasks.suite_config import SuiteConfig
from siglip_train.study.config import StudyConfig
from siglip_train.trainer.config import TrainConfig
from tests.support.paths import REPOSITORY_ROOT

PAGES = [
    path
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "examples/**/*.md")
    for path in sorted(REPOSITORY_ROOT.glob(pattern))
]
TRAINING_DEFAULTS = {"model": "tiny", "data": {"annotations": "captions.csv"}}
# The schema that a `yaml NAME` fence names, and the required keys that a fragment may omit.
SCHEMAS = {
    "pool": (PoolConfig, {}),
    "suite": (SuiteConfig, {}),
    "train": (TrainConfig, TRAINING_DEFAULTS),
    "study": (StudyConfig, {}),
}
# `siglip-train` is also a Docker image's name, followed by a build context or by the command.
COMMAND_PATTERN = re.compile(r"(?<!\S)siglip-(?:eval|train|pack) (?!siglip-|\.\n).*")

load_cached_commands = functools.cache(load_commands)


@functools.cache
def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_inline_tokens(path, token_types):
    children = (child for token in parse_page(path) for child in token.children or ())
    return [child for child in children if child.type in token_types]


def list_samples(language):
    return [
        pytest.param(token, id=f"{path.name}:{token.map[0] + 1}")
        for path in PAGES
        for token in parse_page(path)
        if token.type == "fence" and token.info.partition(" ")[0] == language
    ]


def list_anchors(path):
    """Return GitHub's anchor for each heading."""
    tokens = parse_page(path)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def list_command_lines(script):
    script = re.sub(r"-m siglip_(eval|train)\b", r"siglip-\1", script.replace("\\\n", " "))
    return COMMAND_PATTERN.findall(script)


def validate_command_line(line, *, complete=True):
    """Parse `line` with the real CLI, without its callbacks, which would read the named files."""
    program, name, *arguments = shlex.split(line, comments=True)
    commands = load_cached_commands(program)
    assert name in commands, f"Unknown command: {line}"
    command = commands[name]
    values, extra_arguments, _ = command.make_parser(command.context_class(command)).parse_args(
        arguments
    )
    assert not extra_arguments, f"Unexpected arguments: {line}"
    required = {parameter.name for parameter in command.params if parameter.required and complete}
    assert all(values.get(name) for name in required), f"Missing one of {required}: {line}"


def validate_python_sample(source):
    """Resolve the toolkit's names in `source`, and bind each call to its signature."""
    tree = ast.parse(source)
    compile(tree, "<sample>", "exec")
    namespace = {name: import_module(name) for name in PACKAGES}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGES):
            module = import_module(node.module)
            namespace |= {alias.name: getattr(module, alias.name) for alias in node.names}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call):
            continue
        root_name, *attributes = ast.unparse(node.func).split(".")
        if root_name in namespace and all(map(str.isidentifier, attributes)):
            function = functools.reduce(getattr, attributes, namespace[root_name])
            signature(function).bind(*node.args, **{word.arg: None for word in node.keywords})


@pytest.mark.parametrize("sample", list_samples("sh"))
def test_shell_commands_parse(sample):
    for line in list_command_lines(sample.content):
        validate_command_line(line)
    for path in re.findall(r"\b(?:benchmarks|canaries|docker|examples)/[\w./-]+", sample.content):
        assert "." not in path or (REPOSITORY_ROOT / path).exists(), path


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_inline_commands_options_and_paths_exist(path):
    commands = [c for program in PROGRAM_MODULES for c in load_cached_commands(program).values()]
    parameters = [parameter for command in commands for parameter in command.params]
    options = {name for p in parameters for name in (*p.opts, *p.secondary_opts)}
    # Options of Docker, torchrun and a benchmark script, of CLIP_benchmark, and of every program.
    options |= {"--cpus", "--cpuset-cpus", "--user", "--shutdown-timeout", "--gate"}
    options |= {"--no_amp", "--help", "--version"}
    for token in list_inline_tokens(path, {"code_inline"}):
        code = token.content
        if re.match(r"siglip-(eval|train|pack) ", code):
            validate_command_line(code, complete=False)
        elif code.startswith("--"):
            assert code.split()[0] in options, code
        elif re.fullmatch(r"(siglip_eval|siglip_train|tests|examples)/[a-z\d_./-]+", code):
            is_user_data = code == "examples/studies/flickr"
            assert is_user_data or (REPOSITORY_ROOT / code).exists(), code


@pytest.mark.parametrize("sample", list_samples("yaml"))
def test_yaml_samples_match_their_schema(sample, tmp_path):
    schema, defaults = SCHEMAS[sample.info.removeprefix("yaml ")]
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "captions.csv").write_text("image,caption\na.png,a black square\n")
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(TRAINING_DEFAULTS))
    (tmp_path / "checkpoints/step-1").mkdir(parents=True)
    omitted = {key: defaults[key] for key in defaults.keys() - yaml.safe_load(sample.content)}
    config_path = tmp_path / "sample.yaml"
    config_path.write_text(sample.content + (yaml.safe_dump(omitted) if omitted else ""))
    load_config(config_path, schema)


@pytest.mark.parametrize("sample", list_samples("python"))
def test_python_samples_use_existing_names_and_parameters(sample):
    validate_python_sample(sample.content)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    broken_links = []
    for token in list_inline_tokens(path, {"link_open", "image"}):
        link = token.attrs.get("href") or token.attrs["src"]
        file_name, _, anchor = link.partition("#")
        target = (path.parent / file_name).resolve() if file_name else path
        if "://" not in link and not (
            target.exists() and (not anchor or anchor in list_anchors(target))
        ):
            broken_links.append(link)
    assert not broken_links


def test_readme_links_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\(docs/(\w+\.md)\)", readme)) == {
        path.name for path in REPOSITORY_ROOT.glob("docs/*.md")
    }


def test_api_reference_is_current():
    is_current = PAGE_PATH.read_text(encoding="utf-8") == render_page()
    assert is_current, "docs/api.md is outdated. Run `make docs`."


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("siglip-eval score pool.yaml", "Unknown command"),
        ("siglip-eval run pool.yaml \\\n  --modle M", "No such option"),
        ("siglip-eval run a.yaml b.yaml", "Unexpected arguments"),
        ("siglip-eval calibrate dev.yaml", "Missing"),
        ("torchrun -m siglip_train fit config.yaml", "Unknown command"),
    ],
)
def test_invalid_commands_are_detected(script, message):
    (line,) = list_command_lines(script)
    with pytest.raises(Exception, match=message):
        validate_command_line(line)


@pytest.mark.parametrize(
    ("source", "error_type"),
    [
        ("from siglip_eval import score_pool", AttributeError),
        ("siglip_eval.score_pool()", AttributeError),
        ("siglip_eval.run_pool('pool.yaml', modle='M')", TypeError),
    ],
)
def test_invalid_python_samples_are_detected(source, error_type):
    with pytest.raises(error_type):
        validate_python_sample(source)
