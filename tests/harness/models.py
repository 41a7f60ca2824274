import itertools

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def model_that_calls(*calls):
    numbers = itertools.count()
    script = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call_{next(numbers)}"}])
        for name, args in calls
    ]
    return ScriptedModel(messages=iter([*script, AIMessage("Done.")]), disable_streaming=True)
