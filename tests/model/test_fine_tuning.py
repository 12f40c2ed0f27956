import isolation
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from test_nf4 import load_nf4
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from norn import NornCache, NornForCausalLM, NornForSequenceClassification

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "bf16": False}
MEMORY_PROJECTIONS = r".*memory\.(q|k|v|gate|out)_proj"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    isolation.go_offline(monkeypatch)


def examples(count=8, length=40):
    """Rows with different numbers of labels, which a wrong average over accumulated batches would show."""
    ids = tiny.ids(length, rows=count)
    return [{"input_ids": row, "labels": row.where(torch.arange(length) > 4 * n, -100)} for n, row in enumerate(ids)]


def test_trainer_accumulates_checkpoints_and_evaluates(tmp_path):
    def train(**options):
        model = tiny.model()
        args = TrainingArguments(tmp_path, max_steps=1, optim="sgd", learning_rate=0.5, **QUIET, **options)
        trainer = Trainer(model, args, train_dataset=examples(), eval_dataset=examples())
        return trainer, trainer.train().training_loss

    whole, loss = train(per_device_train_batch_size=8)
    parts, accumulated = train(
        per_device_train_batch_size=2, gradient_accumulation_steps=4, gradient_checkpointing=True
    )
    assert accumulated == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict())
    assert whole.evaluate()["eval_loss"] < loss
    whole.model.config.use_cache = True
    assert whole.predict(examples()).predictions.shape == (8, 40, 272)


def test_trainer_resumes_from_a_checkpoint_that_is_a_whole_repository(tiny_folder, tmp_path):
    def train(**options):
        model = NornForCausalLM.from_pretrained(tiny_folder)
        args = TrainingArguments(tmp_path, max_steps=2, save_steps=1, **QUIET | {"save_strategy": "steps"})
        Trainer(model, args, train_dataset=examples()).train(**options)
        return model

    model, resumed = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())
    assert (tmp_path / "checkpoint-2" / "modeling_norn.py").is_file()
    tuned, ids = NornForCausalLM.from_pretrained(tmp_path / "checkpoint-2"), tiny.ids(30)
    assert tuned.config.weights_id != NornForCausalLM.from_pretrained(tiny_folder).config.weights_id
    assert tuned.generate(ids, max_new_tokens=3, return_dict_in_generate=True).cache.get_seq_length() == 32


@pytest.mark.parametrize("options", [{}, {"padding_free": True}], ids=str)
def test_sft_with_packing_has_the_loss_of_the_documents_alone(tiny_folder, tmp_path, options):
    model, tokenizer = NornForCausalLM.from_pretrained(tiny_folder), tiny.tokenizer()
    texts = [f"Document {n} says that " + "the fox ran. " * n for n in range(1, 7)]
    documents = [tokenizer.encode(text + tokenizer.eos_token, return_tensors="pt") for text in texts]
    count = sum(document.numel() - 1 for document in documents)
    alone = sum(model(document, labels=document, num_items_in_batch=count).loss for document in documents)

    args = SFTConfig(tmp_path, packing=True, max_length=200, max_steps=1, **QUIET, **options)
    trainer = SFTTrainer(model, args, train_dataset=Dataset.from_dict({"text": texts}), processing_class=tokenizer)
    assert len(trainer.train_dataset) < len(texts)
    assert trainer.train().training_loss == pytest.approx(alone.item(), rel=1e-4)


def test_sft_trains_a_qlora_adapter(tiny_folder, tmp_path):
    trainer = SFTTrainer(
        load_nf4(tiny_folder),
        SFTConfig(tmp_path, packing=True, max_steps=3, learning_rate=0.01, logging_steps=1, **QUIET),
        train_dataset=Dataset.from_dict({"text": ["The fox ran over the hill.", "And then it ran back."]}),
        processing_class=tiny.tokenizer(),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    first, _, last = (entry["loss"] for entry in trainer.state.log_history[:3])
    assert last < first - 0.1


def fit(model, ids, steps=3):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.02)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("targets", [MEMORY_PROJECTIONS, "all-linear"])
@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapter_trains_reloads_and_merges(tiny_folder, tmp_path, targets, four_bit):
    def load():
        return load_nf4(tiny_folder, torch.float32) if four_bit else NornForCausalLM.from_pretrained(tiny_folder)

    base, ids = prepare_model_for_kbit_training(load()), tiny.ids(50)
    before = base(ids, labels=ids)
    tuned = fit(get_peft_model(base, LoraConfig(target_modules=targets, task_type="CAUSAL_LM")), ids)
    after = tuned(ids, labels=ids)
    learned = [weight.any() for name, weight in tuned.named_parameters() if "memory" in name and "lora_B" in name]
    assert len(learned) == 5
    assert all(learned)
    assert after.loss < before.loss - 0.1

    tuned.save_pretrained(tmp_path)
    reloaded = PeftModel.from_pretrained(load(), tmp_path)
    assert torch.equal(reloaded.generate(ids, max_new_tokens=5), tuned.generate(ids, max_new_tokens=5))
    error = tiny.relative_error(reloaded.merge_and_unload()(ids).logits, after.logits)
    # Merging into NF4 rounds the weights again.
    assert error < (0.7 * tiny.relative_error(before.logits, after.logits) if four_bit else 1e-4)


def test_a_detached_cache_carries_state_and_no_gradient():
    model, ids, cache = tiny.model().train(), tiny.ids(90), NornCache()
    embeds = [model.get_input_embeddings()(segment).detach().requires_grad_() for segment in ids.split(30, 1)]
    logits = []
    for segment in embeds:
        logits.append(model(inputs_embeds=segment, cache=cache.detach()).logits)
        logits[-1].square().mean().backward()
        assert [each.grad is not None for each in embeds] == [each is segment for each in embeds]
        segment.grad = None
    assert tiny.relative_error(torch.cat(logits, 1), model(ids).logits) < 1e-4


def test_the_classification_head_ignores_padding_and_trains(tiny_folder, tmp_path):
    model, ids = NornForSequenceClassification.from_pretrained(tiny_folder, num_labels=2), tiny.ids(40, rows=2)
    torch.testing.assert_close(model.model.state_dict(), tiny.model().model.state_dict())
    ids[0, 25:], ids[1, :10] = 0, 0
    alone = torch.cat([model(row[row != 0][None]).logits for row in ids])
    assert tiny.relative_error(model(ids, attention_mask=ids != 0).logits, alone) < 1e-4

    rows = [{"input_ids": row, "labels": n % 2} for n, row in enumerate(tiny.ids(30, rows=8))]
    trainer = Trainer(model, TrainingArguments(tmp_path, max_steps=10, learning_rate=3e-3, **QUIET), train_dataset=rows)
    trainer.train()
    assert trainer.predict(rows).predictions.argmax(1).tolist() == [0, 1] * 4
