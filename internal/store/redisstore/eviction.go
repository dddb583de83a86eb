package redisstore

import (
	"context"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"
)

// checkEviction fails if the server may evict keys or cannot be reached. A
// server that will not tell passes.
func checkEviction(ctx context.Context, client redis.UniversalClient) error {
	info := redis.NewInfoCmd(ctx, "info", "memory")
	if err := client.Process(ctx, info); err != nil {
		if isDeclined(err) {
			return nil
		}
		return err
	}
	limit, policy := info.Item("Memory", "maxmemory"), info.Item("Memory", "maxmemory_policy")
	// Some managed services enforce a limit that they do not report.
	if limit == "0" || policy == "" || policy == "noeviction" {
		return nil
	}
	return fmt.Errorf("the server may evict records, and a forgotten record lets its call run twice: "+
		"change maxmemory-policy from %q to noeviction, or accept the risk with AllowEviction", policy)
}

// isDeclined tells a server that withholds a command from one in trouble.
func isDeclined(err error) bool {
	troubles := []string{"BUSY", "LOADING", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN", "MISCONF", "DENIED"}
	return isReply(err) && !redis.IsAuthError(err) && !redis.IsMaxClientsError(err) &&
		!slices.ContainsFunc(troubles, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}
