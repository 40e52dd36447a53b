// Streams two requests at once, and aborts the second after its first words.
//
//   cargo build --release --workspace
//   cc server/capi/examples/chat.c -Itarget/release -Ltarget/release -ldespina -pthread -o chat
//   LD_LIBRARY_PATH=target/release ./chat '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'

#include <despina.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    DespinaEngine *engine;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int open_requests, story_calls;
} State;

// A real program would parse the JSON. Quotes inside its strings are escaped, so searching is safe.
static void on_chunks(const char *json, void *user) {
    State *state = user;
    puts(json);
    if (strstr(json, "\"id\":\"story\"") && ++state->story_calls == 3)
        despina_engine_abort(state->engine, "story");
    pthread_mutex_lock(&state->lock);
    for (const char *at = json; (at = strstr(at, "\"choices\":[]")); at++) state->open_requests--;
    pthread_cond_signal(&state->changed);
    pthread_mutex_unlock(&state->lock);
}

int main(int count, char **arguments) {
    const char *config = count > 1 ? arguments[1] : "{\"model\": \"HuggingFaceTB/SmolLM2-135M-Instruct\"}";
    const char *question =
        "{\"messages\": [{\"role\": \"user\", \"content\": \"What is the capital of France?\"}],"
        " \"temperature\": 0, \"max_tokens\": 12}";
    const char *story =
        "{\"messages\": [{\"role\": \"user\", \"content\": \"Tell a long story.\"}],"
        " \"max_tokens\": 400, \"ignore_eos\": true}";

    State state = {NULL, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 2, 0};
    DespinaEngine *engine = state.engine = despina_engine_new(on_chunks, &state);
    bool has_started = despina_engine_reload(engine, config) &&
                       despina_engine_chat_completion(engine, question, "question") &&
                       despina_engine_chat_completion(engine, story, "story");
    if (!has_started) fprintf(stderr, "%s\n", despina_engine_last_error(engine));

    pthread_mutex_lock(&state.lock);
    while (has_started && state.open_requests > 0) pthread_cond_wait(&state.changed, &state.lock);
    pthread_mutex_unlock(&state.lock);
    despina_engine_free(engine);
    return !has_started;
}
