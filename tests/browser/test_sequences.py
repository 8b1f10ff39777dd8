"""A stateful model in the console."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.pipelines import COUNTER, sequence

pytestmark = pytest.mark.browser


def test_runs_are_the_steps_of_a_sequence_until_it_starts_again(composed, visit):
    console = visit(composed, [400, 404, "net"]).open("counter")
    status = console.role("group", "Sequence").get_by_role("status")

    def run(x, total, step, **fields):
        reply = console.run(json.dumps({"inputs": {"x": [[x]]}, **fields}))
        expect(reply).to_contain_text(f"Step {step} · Version 1" if step else "Version 1")
        expect(reply.locator("pre, .bars td:last-child")).to_have_text(
            re.compile(rf"^\W*{total}\W*$")
        )

    expect(console.run()).to_contain_text("Step 1")
    console.click("Start again")
    expect(status).to_have_text("Run sends step 1 of a new sequence.")
    run(1, total=1, step=1)
    run(2, total=3, step=2)
    expect(console.run('{"inputs": {"x": [[1], [2]]}}')).to_contain_text("shape_mismatch")
    expect(status).to_have_text("Step 2 is done. Run sends step 3.")

    # Neither of these touches the page's sequence.
    run(7, total=7, step=None, sequence={"start": True, "end": True})
    expect(status).to_contain_text("adds no sequence")
    console.role("textbox", "Request").fill('{"inputs": {"x": [[9]]}}')
    console.click("Copy as curl")
    code = console.page.get_by_label("Code").inner_text()
    assert '"data":[[9.0]]' in subprocess.check_output(["bash"], input=code, text=True)
    run(4, total=7, step=3)

    id = next(url for url in console.urls if "sequence_id" in url).split("=")[1].split("&")[0]
    composed.predict("counter", {"x": [[0]]}, sequence=sequence(id, end=True))
    console.run()
    expect(status).to_contain_text("The sequence has ended")
    run(5, total=5, step=1)

    console.page.route("**/predict?*", lambda route: route.abort(), times=1)
    console.run()
    expect(status).to_contain_text("Step 2 may or may not have run. Run sends step 1")


def test_hooks_take_steps_too_and_no_shadow_is_offered(composed, visit):
    console = visit(composed).open("hooked", "invoke")
    console.role("textbox", "Text or JSON").fill("abc")

    for step in 1, 2:
        console.click("Run")
        console.shows(f"Step {step} · Version 1")
    expect(console.role("region", "Reply")).to_contain_text("[[6]]")

    composed.upload("hooked", COUNTER, stage=True)
    console.open("hooked", "rollout").shows("Promote version 2")
    compare = console.role("listitem", "Compare")
    expect(compare).to_contain_text("A stateful model has no shadow")
    expect(compare.get_by_role("button")).to_have_count(0)
