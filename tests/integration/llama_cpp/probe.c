// Prints what llama.cpp makes of a file, as JSON. Its own programs show too little of it.
//   probe FILE logits TOKEN...   a row for each token, computed in float32
//   probe FILE tokens TEXT...    the tokens that end generation, and then those of each text

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TOKENS = 4096 };
static llama_token tokens[MOST_TOKENS];

static int print_logits(struct llama_model *model, int count, char **ids) {
  struct llama_context_params options = llama_context_default_params();
  options.n_ctx = 0;
  options.n_threads = options.n_threads_batch = 1;
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context *context = llama_init_from_model(model, options);
  if (!context) return 1;
  for (int i = 0; i < count; i++) {
    tokens[0] = atoi(ids[i]);
    if (llama_decode(context, llama_batch_get_one(tokens, 1))) return 1;
    const float *logits = llama_get_logits_ith(context, -1);
    for (int n = 0; n < llama_vocab_n_tokens(llama_model_get_vocab(model)); n++)
      printf("%s%.9g", n ? "," : i ? "],[" : "[[", logits[n]);
  }
  return puts("]]") < 0;
}

static int print_tokens(const struct llama_vocab *vocabulary, int count, char **texts) {
  printf("[[");
  for (int n = 0, found = 0; n < llama_vocab_n_tokens(vocabulary); n++)
    if (llama_vocab_is_eog(vocabulary, n)) printf("%s%d", found++ ? "," : "", n);
  for (int i = 0; i < count; i++) {
    int length = llama_tokenize(vocabulary, texts[i], strlen(texts[i]), tokens, MOST_TOKENS, 1, 1);
    printf("],[");
    for (int n = 0; n < length; n++) printf("%s%d", n ? "," : "", tokens[n]);
  }
  return puts("]]") < 0;
}

int main(int count, char **words) {
  struct llama_model_params options = llama_model_default_params();
  options.vocab_only = !strcmp(words[2], "tokens");
  options.n_gpu_layers = 0;
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(words[1], options);
  if (!model) return 1;
  if (options.vocab_only) return print_tokens(llama_model_get_vocab(model), count - 3, words + 3);
  return print_logits(model, count - 3, words + 3);
}
