"""The records of `eval --task`, as people save them."""

from chats import write_records
from program import row


def test_tasks_take_any_letter_case_float_indices_and_trailing_space(chat_model):
    def score(task, record):
        write_records("task.jsonl", [record])
        return row("eval", m=chat_model, task=task, data="task.jsonl")

    assert score("lambada", {"Text": "the cat sat \n"}) == score("lambada", {"text": "the cat sat"})
    for task in ("choices", "hellaswag"):
        accuracies = []
        for gold in (0, 1):
            plain = score(task, {"query": "the", "choices": ["cat", "dog"], "gold": gold})
            other = {"Query": "the", "CHOICES": ["cat", "dog"], "Gold": f"{gold}.0"}
            assert score(task, other) == plain
            accuracies.append(plain["accuracy"])
        assert sorted(accuracies) == [0, 1]
