// llama.cpp's decoder on given tokens or embeddings, for quality_decoders.py.
#include <string.h>

#include "llama.h"

static void ignore(enum ggml_log_level level, const char *text, void *data) {}

struct llama_context *open_decoder(const char *path, int tokens, int threads) {
  llama_log_set(ignore, NULL);
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = tokens;
  settings.n_threads = settings.n_threads_batch = threads;
  return model ? llama_init_from_model(model, settings) : NULL;
}

void close_decoder(struct llama_context *context) {
  struct llama_model *model = (struct llama_model *)llama_get_model(context);
  llama_free(context);
  llama_model_free(model);
}

// `count` tokens or embeddings replace those from `start` on. If `logits` is not null, it gets
// theirs. Returns 0 for success.
int forward(struct llama_context *context, int start, int count, llama_token *tokens,
            float *embeddings, float *logits) {
  const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  int8_t wanted[count];
  memset(wanted, logits != NULL, count);
  llama_memory_seq_rm(llama_get_memory(context), 0, start, -1);
  const llama_batch batch = {count, tokens, embeddings, .logits = wanted};
  if (llama_decode(context, batch)) return 1;
  for (int row = 0; logits && row < count; row++)
    memcpy(logits + row * vocabulary, llama_get_logits_ith(context, row),
           vocabulary * sizeof(float));
  return 0;
}
