package redisstore

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// checkEviction fails if the server may evict keys, unless that is allowed, or
// cannot be reached. A server that will not tell passes.
func checkEviction(ctx context.Context, client redis.UniversalClient, config Config) (told bool, err error) {
	info := redis.NewInfoCmd(ctx, "info", "memory")
	if err := client.Process(ctx, info); err != nil {
		if isReply(err) && !isTrouble(err) {
			return false, nil
		}
		return false, err
	}
	limit, policy := info.Item("Memory", "maxmemory"), info.Item("Memory", "maxmemory_policy")
	// Some managed services enforce a limit that they do not report.
	if config.AllowEviction || limit == "0" || policy == "" || policy == "noeviction" {
		return policy != "", nil
	}
	return true, fmt.Errorf("the server may evict records, and a forgotten record lets its call run twice: "+
		"change maxmemory-policy from %q to noeviction, or accept the risk with AllowEviction", policy)
}
