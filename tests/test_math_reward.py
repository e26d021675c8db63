import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_grpo
from train_grpo import exact_match_reward, format_reward, math_reward

GSM8K_STYLE = "She has 16 - 7 = <<16-7=9>>9 left, and the answer is 9 * 2 dollars.\n#### 18"


@pytest.mark.parametrize(
    "completion",
    [
        r"So it is \boxed{18}.",
        r"First \boxed{3}, no wait, \boxed{18}",
        r"$$\boxed{\frac{36}{2}}$$ which took 3 steps",
        r"\boxed{18 \text{ dollars}}",
        r"\boxed{\$18.00}",
        "9 * 2 = 18\n#### 18",
        "#### 18\n\nQuestion: Tom has 5 cats",
        "#### Step 1: take 16\nThat leaves 18.",
        "#### 1. Find the total\nIt comes to 18.",
        "We have 3 and 6.\nAnswer: 18",
        "**Answer:** $18",
        "**Final Answer**:\n\n18 eggs in 2 days",
        "Answer: 9 * 2 = 18",
        "Answer: She has 16 eggs.\nSo she makes 18 dollars.",
        "The answer is 18.",
        "The answer is: $18$.",
        "The answer is 18, from 9 eggs.",
        "To answer this, take 3 apples.\nShe has 18.",
        "It costs $5 at first and then $18.",
        "She makes 9 * 2 = 18 dollars.",
        "3 boxes of 6 make 18",
        "The answer is 9 apples + 9 apples = 18 apples.",
        "Answer: 18 dollars\n\nThis took 3 steps.",
        "The answer is 36/2\nsince there are 9 pairs",
        "18",
        " 18.0\n",
        "x = 18",
    ],
)
def test_every_way_to_state_an_answer(completion):
    references = ["18", 18, 18.0, GSM8K_STYLE, r"Thus \boxed{18}.", ["7", "18"], "19", "3", "9"]
    assert math_reward(completions=[completion] * 9, answer=references) == [1] * 6 + [0] * 3


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "I do not know.",
        r"18 is wrong: \boxed{17}",
        r"\boxed{}",
        "18\n#### 5",
        "9 + 9 is twelve",
        "Who knows what 9*2 is",
        "-18",
        "180",
        "1.8",
    ],
)
def test_wrong_and_missing_answers_score_zero(completion):
    assert math_reward(completions=[completion], answer=["18"]) == [0]


@pytest.mark.parametrize("answer", ["3 and 4", "3 or 4", "4 or 3", "3 million", "3 sqrt(2)", "3 hours 20 minutes"])
def test_words_that_change_a_number_are_not_dropped_as_a_unit(answer):
    assert math_reward([rf"\boxed{{{answer}}}", f"Answer: {answer}"], ["3", "3"]) == [0, 0]


@pytest.mark.parametrize("sum_", ["4 + 7", "4+7", "15 - 4", "(3 + 8) * 1", "22 / 2", r"5.5 \times 2"])
@pytest.mark.parametrize(
    "form", ["%s.", "%s = ", "$%s$ is equal to", "I cannot do $%s$, sorry.", r"\boxed{%s}", "%s = 12"]
)
def test_repeating_the_calculation_is_no_answer(sum_, form):
    assert math_reward([form % sum_, f"{sum_} = 11"], ["11"] * 2) == [0, 1]


def test_a_reference_of_two_values_needs_both():
    assert math_reward([r"\boxed{1}", r"\boxed{3, 1}"], ["1 and 3"] * 2) == [0, 1]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\frac{1}{2}", "0.5", "2"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)", r"(\pi/2,3)"),
        (r"90^\circ", "90", "45"),
        (r"\text{Evelyn}", "Evelyn", "Carla"),
        (r"\$32,\!348", "32348", "32"),
        ("#### 1,250", "1250", "1"),
        ("1 250", r"1{,}250", "250"),
        (r"3\sqrt{13}", r"\sqrt{117}", r"\sqrt{13}"),
        ("x^2 + 2x + 1", "(x+1)^2", "x^2+1"),
        (
            r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
            r"\begin{pmatrix}1\\2\end{pmatrix}",
            r"\begin{pmatrix}2\\1\end{pmatrix}",
        ),
        (r"864 \mbox{ inches}^2", "864", "2"),
        (r"\{1, 2\}", r"\{2,1\}", r"\{1\}"),
        ("-3", "-3.0", "3"),
        (0, "0", "1"),
        ("1.2E+03", "1200", "1.2"),
        ("1\u00a0250.5", "1250.5", "250.5"),
        ("\uff11\uff12", "12", "1"),
        (1e-05, "0.00001", "e-5"),
    ],
)
def test_equality_is_mathematical(reference, right, wrong):
    assert math_reward([rf"\boxed{{{right}}}", rf"\boxed{{{wrong}}}"], [reference] * 2) == [1, 0]


@pytest.mark.parametrize("reference", ["", None, float("nan"), "???", r"\frac{", "See the proof above", {"a": 1}, []])
def test_an_unusable_reference_is_an_error_and_never_a_score(reference):
    with pytest.raises(ValueError, match="reference answer"):
        math_reward(["18"], [reference])


def test_an_unfinished_thought_scores_zero():
    completions = [r"<think>\boxed{18}", r"\boxed{18}</think>Hm.", r"\boxed{3}</think>It is \boxed{18}."]
    assert math_reward(completions, ["18"] * 3, after_think=True) == [0, 0, 1]
    assert math_reward(completions, ["18"] * 3) == [1, 1, 1]


def test_a_tower_of_powers_scores_zero_off_the_main_thread_and_checking_goes_on():
    logged = []
    completions = [r"\boxed{9^{9^{9^{9}}}!}", r"\boxed{36/2}"]
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(math_reward, completions, ["18"] * 2, time_limit=1, log_metric=lambda *a: logged.append(a))
        assert scores.result() == [0, 1]
    assert logged == [("math_timeout_rate", 1), ("math_timeout_rate", 0)]


def test_model_output_is_not_executed(tmp_path):
    code = f"__import__('pathlib').Path({json.dumps(str(tmp_path / 'ran'))}).touch()"
    assert math_reward([code, rf"\boxed{{{code}}}", f"Answer: {code}", f"#### ${code}$"], ["123456"] * 4) == [0] * 4
    assert not (tmp_path / "ran").exists()


@given(st.integers(-(10**9), 10**9), st.sampled_from([r"\boxed{%s}", "#### %s", "Answer: %s.", "%s"]), st.booleans())
def test_a_marked_number_is_extracted_whole(number, form, grouped):
    assert train_grpo.final_answer(form % (f"{number:,}" if grouped else number)) == rf"\boxed{{{number}}}"


def test_exact_match():
    completions = [" Paris\n", "paris", "Paris.", [{"role": "assistant", "content": "Paris"}]]
    assert exact_match_reward(completions, ["Paris"] * 4) == [1, 0, 0, 1]
    assert exact_match_reward(completions, ["PARIS"] * 4, ignore_case=True) == [1, 1, 0, 1]
    assert exact_match_reward(["18", "7", "100"], [18.0, "007", 100.0]) == [1, 0, 1]


def test_format_counts_a_think_tag_that_the_template_opened():
    pattern, completions = r"^<think>.*</think>.+$", ["a\nb</think>c", "a\nb</think>c", "<think>a</think>c", "a"]
    prompts = ["Q <think>\n", "Q", "Q", "Q <think>"]
    assert format_reward(completions, pattern, prompt_text=prompts) == [1, 0, 1, 0]
