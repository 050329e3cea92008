name: next_token
_target_: fedrun.tasks.next_token.NextToken
_traits_: {takes_logits: true}
