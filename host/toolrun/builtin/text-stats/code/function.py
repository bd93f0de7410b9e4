# ASCII punctuation, then typographic quotes, dashes, the ellipsis and Spanish opening marks.
PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~\u2018\u2019\u201c\u201d\xab\xbb\u2013\u2014\u2026\xbf\xa1"


class AgentSpaceV1Tool:
    def __init__(self, tool_id, tool_data):
        self.set_top_n(tool_data["tool_parameters"].get("top_n", 3))

    def set_top_n(self, top_n):
        if type(top_n) is not int or top_n < 0:
            raise ValueError(f"top_n must be a non-negative integer, not {top_n!r}")
        self.top_n = top_n

    def execute(self, input_data):
        counts = {}
        for word in input_data["text"].lower().split():
            if word := word.strip(PUNCTUATION):
                counts[word] = counts.get(word, 0) + 1
        # The second sort is stable, so ties stay in alphabetical order.
        ranked = sorted(sorted(counts), key=counts.get, reverse=True)
        return {"word_count": sum(counts.values()), "unique_words": len(counts), "top_words": ranked[: self.top_n]}

    def execute_command(self, command_name, data):
        if command_name != "set_top_n":
            raise ValueError(f"unknown command {command_name!r}: the only command is set_top_n")
        self.set_top_n(data.get("top_n"))
        return {"top_n": self.top_n}
