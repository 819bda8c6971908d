"""An engine that does next to nothing, for timing the pipeline itself."""


class Counting:
    def load(self, path, setup):
        pass

    def generate(self, prompts, decoding, mark):
        for _ in range(decoding.max_new_tokens):
            mark()
        return [list(range(100, 100 + decoding.max_new_tokens)) for _ in prompts]
