"""Text in and out: tokenizer, chat templates, detokenising, tools and grammars."""
