"""How a chat becomes tokens, with any chat template. It imports nothing else of this project."""

from ds_models.chat.format import ChatFormat, Tokens
from ds_models.chat.messages import KNOWN_KEYS, Chat, ChatError, decoded, read_chat

__all__ = ["KNOWN_KEYS", "Chat", "ChatError", "ChatFormat", "Tokens", "decoded", "read_chat"]
