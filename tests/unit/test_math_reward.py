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


@pytest.mark.parametrize("conclusion", ["No solution exists.", "The result is twenty-four", "I don't know."])
def test_a_conclusion_in_words_outranks_the_thought(conclusion):
    assert math_reward([rf"<think>\boxed{{23}}</think>{conclusion}"], ["23"]) == [0]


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


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("<think>Add.</think><answer>23</answer>", "23", "2"),
        ("<think>Maybe the answer is 23.</think><answer>24</answer>", "24", "23"),
        ("<think>\\boxed{23}</think>\n<answer>\n$24$\n</answer>\nThat took 3 steps.", "24", "23"),
        (r"<think>It is <answer>23</answer>, or not?</think>So it is 24.", "24", "23"),
        (r"[THINK]\boxed{23}[/THINK]She has 24 left.", "24", "23"),
        (r"<think>\boxed{B}</think>C", "C", "B"),
        (r"First \boxed{23}. <ANSWER>3 boxes of 8 make 24</ANSWER>", "24", "23"),
        (r"<answer>So it is \boxed{\frac{1}{2}} of 8.</answer>", "0.5", "8"),
        (r"<answer>23</answer> Wait: \boxed{24}", "24", "23"),
        (r"<answer>\sin x + 1</answer>", r"1 + \sin x", "1"),
        ("<answer>24", "24", "2"),
        ("24</answer>", "<think>23?</think><answer>24</answer>", "23"),
        (r"The answer is $7\pi$. Hope that helps.", r"7\pi", "7"),
        (r"The answer is \(7\pi\), because 3 + 4 = 7.", r"7\pi", "7"),
        (r"The answer is $2\sqrt{3}$ square units for all 4 cases.", r"\sqrt{12}", "4"),
        (r"**Answer:** 7\pi square units", r"7\pi", "7"),
        ("Answer: $\\pi$\nThat took 3 steps.", r"\pi", "3"),
        ("The answer is $x^2 + 1$. I checked 2 cases.", "1 + x^2", "2"),
        ("The final answer is $14{,}916$. I hope it is correct.", "14916", "916"),
        ("The answer is 18 because 20 - 18 = 2.", "18", "2"),
        (r"So the area is 7\pi (that is, all of it).", r"7\pi", "7"),
        (r"\boxed{the area is $7\pi$}", r"7\pi", "7"),
        (r"\boxed{Total: 18}", "18", "1"),
        ("The area is 5 m².", "5", "2"),
        ("The answer is 5 cm².", "5", "2"),
        ("Answer: `€18` ✅", "18", "1"),
        ("The answer is 18 (from 9 eggs).", "18", "9"),
        (r"\boxed{18 km/h}", "18", "1"),
        (r"\boxed{25°C}", "25", "2"),
        ("The answer is 25 m^2.", "25", "2"),
        (r"\boxed{250 mg}", "250", "25"),
        (r"\boxed{\frac{1}{2}mg}", r"\frac{mg}{2}", "0.5"),
        (r"\boxed{\frac{mL^2}{3}}", r"\frac{1}{3}mL^2", r"\frac{1}{3}mL"),
        ("The answer is 5. Wait, no, it is 6.", "6", "5"),
        ("The answer is 5. Or 6. Or 7.", "7", "5"),
        ("The answer is 2x + 1 for all x.", "2x+1", "1"),
        ("The answer is 42, so 3 boxes remain.", "42", "3"),
        ("The answer is 42 (6 * 7 = 42).", "42", "7"),
        ("The answer is ≈ 3.14", "3.14", "3"),
        ("So we get 2*sqrt(3).", r"\sqrt{12}", "2"),
        (r"\boxed{52_8}", "52_{8}", "52_9"),
        (r"\boxed{10\,000}", "10000", "0"),
        (r"Of 3 it is \boxed 5", "5", "3"),
        (r"It is \boxed{5}. I put it in \boxed{} as in step 2.", "5", "2"),
        ("<think>3</think><final_answer>23</final_answer>", "23", "3"),
        (r"\boxed{1 - \frac{1}{\mathrm{e}}}", "1 - e^{-1}", "1"),
    ],
)
def test_the_stated_answer_counts_and_nothing_near_it(completion, right, wrong):
    assert math_reward([completion] * 2, [right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [
        (r"7.5 \times 10^{-19}", "0.75E-18", r"2.5 \times 10^{-19}"),
        (r"7.5 \times 10^{-19}", 7.5e-19, "0"),
        (r"6.626 \cdot 10^{-34}", "6.626e-34", "6.627e-34"),
        ("0.0000002", r"\frac{1}{5000000}", "0.0000001"),
        ("0.00000333333", r"\frac{1}{300000}", "0.000003"),
        ("0.333333", r"\frac{1}{3}", "0.3333"),
        ("2^{-100}", r"\frac{1}{4^{50}}", "2^{-101}"),
        ("1 + 2^{-100}", r"\frac{1}{4^{50}} + 1", "1 + 2^{-101}"),
        (r"x = 7.5 \times 10^{-19}", "x = 7.5e-19", r"x = 2.5 \times 10^{-19}"),
        (r"7.5 \times 10^{-19} J", r"75 \times 10^{-20} J", r"2.5 \times 10^{-19} J"),
        ("(1e-9, 2e-9)", "(0.000000001, 0.000000002)", "(1e-9, 3e-9)"),
        (r"1.1 \times 10^{23}", "11" + "0" * 22, r"1.2 \times 10^{23}"),
        ("4.5e-9", r"4.5 \times 10^{-9}", "4.5"),
        ("2e3", "2000", "1e6"),
        ("5e-3", "0.005", "5"),
        ("2e-1", "-1 + 2e", "2"),
        ("3 x 10^-4", "0.0003", "3"),
        ("3 × 10⁻⁴", "0.0003", "3"),
        ("−3", "-3", "3"),
        ("7π", r"7\pi", "7"),
        ("π/2", r"\frac{\pi}{2}", "2"),
        ("2√3", r"\sqrt{12}", "2"),
        ("√12", r"2\sqrt{3}", "2"),
        ("(1 + √5)/2", r"\frac{1+\sqrt5}{2}", "2"),
        ("√(2 + √2)", r"\sqrt{2+\sqrt{2}}", r"2\sqrt{2}"),
        ("∛27", "3", "27"),
        ("1½", "1.5", "5.5"),
        ("1 1/2", "1.5", "0.5"),
        ("2⁵", "32", "25"),
        ("x² − 1", "(x-1)(x+1)", "2x - 1"),
        ("(−∞, 3]", r"(-\infty, 3]", r"(-\infty, 3)"),
        ("x ≤ 3", r"x \le 3", "x < 3"),
        ("±2", "2, -2", "2"),
        ("90°", r"90^\circ", "9"),
        ("2·π", r"2\pi", "2"),
    ],
)
def test_small_numbers_and_other_notations(written, right, wrong):
    completions = [rf"\boxed{{{written}}}", written, f"The answer is {written}. Hope that helps."]
    assert math_reward(completions * 2, [right] * 3 + [wrong] * 3) == [1] * 3 + [0] * 3
    as_text = train_grpo.as_text
    assert math_reward([rf"\boxed{{{as_text(right)}}}", rf"\boxed{{{wrong}}}"], [written] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [("4.5e-9", "0.0000000045", "4.5"), ("2√3", r"\sqrt{12}", "2"), ("−3", "-3", "3"), ("3 × 10⁴", "30000", "3")],
)
def test_other_notations_within_a_sentence(written, right, wrong):
    assert math_reward([f"After 6 steps we get {written} in all."] * 2, [right, wrong]) == [1, 0]


@given(st.integers(1, 9999), st.integers(1, 9999), st.integers(-40, 40))
def test_scientific_notation_is_compared_at_any_scale(one, other, exponent):
    completion = rf"\boxed{{{one / 1000} \times 10^{{{exponent}}}}}"
    references = [f"{number}e{exponent - 3}" for number in (one, other)]
    assert math_reward([completion] * 2, references) == [1, one == other]


@pytest.mark.parametrize(
    "both",
    [
        r"The roots are \boxed{4} and \boxed{9}.",
        r"$\boxed{4}$, $\boxed{9}$",
        r"\(\boxed{4}\), or \(\boxed{9}\)",
        r"\[ \boxed{4} \quad \text{and} \quad \boxed{9} \]",
        r"$x_1 = \boxed{4}$ or $x_2 = \boxed{9}$",
        "\\boxed{4}\n\\boxed{9}",
        r"Not \boxed{1}, but \boxed{4 apples} and \boxed{9 apples}",
        "<answer>4</answer> or <answer>9</answer>",
        "The answer is $4$ and $9$. Hope that helps.",
    ],
)
def test_joined_boxes_are_one_answer_in_completions_and_references(both):
    assert math_reward([both] * 4, ["4, 9", "9 and 4", "4", "9"]) == [1, 1, 0, 0]
    assert math_reward([r"\boxed{9, 4}", r"\boxed{4}", r"\boxed{9}"], [both] * 3) == [1, 0, 0]


@pytest.mark.parametrize("others", [["1"], ["?"], ["no idea"], ["{{1}}@"], list(map(str, range(400)))])
def test_a_list_of_guesses_earns_nothing(others):
    lists = [", ".join(rf"$\boxed{{{guess}}}$" for guess in order) for order in ([*others, 518], [518, *others])]
    assert math_reward(lists, ["518"] * 2) == [0, 0]


@pytest.mark.parametrize("before", [r"\boxed{18} and ", r"\boxed{3} and so ", r"\boxed{3}. Or rather ", r"\boxed{3 + "])
def test_otherwise_the_last_box_counts(before):
    assert math_reward([before + r"\boxed{18}"] * 2, ["18", "3"]) == [1, 0]


@pytest.mark.parametrize(
    "reference",
    [
        "N/A",
        "n/a",
        "NA",
        "nan",
        "NaN",
        "None",
        "null",
        "#N/A",
        "#DIV/0!",
        "<NA>",
        "TBD",
        "-",
        "#### N/A",
        r"\boxed{N/A}",
    ],
)
def test_a_placeholder_is_no_reference(reference):
    with pytest.raises(ValueError, match="marks a missing value"):
        math_reward([rf"\boxed{{{reference}}}"], [reference])


def test_what_resembles_a_placeholder_can_be_written_in_latex():
    assert math_reward([r"\boxed{\text{none}}", r"\boxed{n/a}"], [r"\text{None}", r"\frac{n}{a}"]) == [1, 1]


def test_a_list_saved_as_text_is_no_interval():
    with pytest.raises(ValueError, match="a list saved as text"):
        math_reward(["7"], ["['7', '18']"])
