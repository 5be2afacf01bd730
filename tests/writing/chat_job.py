"""Converting chats, and reading back what is learned."""

import itertools
import json

import streamshard as ss
from tests.writing import chat_templates as styles


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


class Job:
    """Converts records in a JSON Lines file, and reads the result."""

    def __init__(self, folder):
        self.folder, self.model, self.file, self.url = (folder / name for name in ("", "model", "a.jsonl", "out"))
        self.use(styles.CHATML)

    def use(self, template, **config):
        (self.model / "chat_template.jinja").unlink(missing_ok=True)
        self.tokenizer = styles.save_tokenizer(self.model, template, **config)

    def __call__(self, records, **options):
        if isinstance(records, list):
            self.file.write_text("".join(json.dumps(record) + "\n" for record in records))
        options = {"chat": "messages", "tokenizer": self.model, "workers": 0, "overwrite": True, **options}
        self.done = ss.convert(self.file if isinstance(records, list) else records, self.url, **options)
        source = ss.open(self.url)
        return [source[n] for n in range(len(source))]

    def text(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def learned(self, sample, prefix=""):
        pairs = zip(sample[prefix + "tokens"], sample[prefix + "loss_mask"], strict=True)
        return [self.text(id for id, _ in run) for on, run in itertools.groupby(pairs, lambda pair: pair[1]) if on]
