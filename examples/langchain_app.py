"""Retrieval, structured output and a tool call, with LangChain as it comes.

despina serve chat=HuggingFaceTB/SmolLM2-135M-Instruct embed=sentence-transformers/all-MiniLM-L6-v2
uv run --no-project --with langchain-openai --with numpy examples/langchain_app.py [BASE_URL]
"""

import sys
from typing import Any, Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel, Field

NOTES = [
    "The ferry to the island leaves at 7 in the morning.",
    "The museum is closed on Mondays.",
    "Bicycles can be hired behind the station.",
]


class Departure(BaseModel):
    vehicle: Literal["ferry", "bus", "train"]
    hour: int = Field(ge=0, le=23)


def weather(place: Literal["island", "town"]) -> str:
    """Gives the weather at a place."""
    return f"It is windy at the {place}."


def main(url: str = "http://127.0.0.1:8000/v1") -> None:
    server: dict[str, Any] = {"base_url": url, "api_key": "unused"}
    # Otherwise LangChain sends the token ids of OpenAI's own models.
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **server)
    chat = ChatOpenAI(model="chat", temperature=0, max_tokens=80, **server)

    question = "When does the boat go?"
    (note,) = InMemoryVectorStore.from_texts(NOTES, embeddings).similarity_search(question, k=1)
    print("Found:", note.page_content)
    print(
        "Parsed:", chat.with_structured_output(Departure).invoke(f"{note.page_content} {question}")
    )

    asking, weather_tool = HumanMessage("How is the weather on the island?"), tool(weather)
    # A larger model decides by itself when to call.
    calling = chat.bind_tools([weather_tool], tool_choice="weather").invoke([asking])
    result = weather_tool.invoke(calling.tool_calls[0])
    print("Called:", calling.tool_calls[0]["args"], "->", result.content)
    print("Said:", chat.invoke([asking, calling, result]).content)


if __name__ == "__main__":
    main(*sys.argv[1:])
