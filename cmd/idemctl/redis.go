package main

import (
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"net/url"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store/redisstore"
)

const redisVariable = "IDEMCTL_REDIS"

var errReplica = errors.New("the server is a replica, whose records may be stale; connect to the primary")

type redisFlags struct {
	*networkFlags
	url, prefix string
}

func declareRedis(flags *flag.FlagSet) *redisFlags {
	r := &redisFlags{networkFlags: declareNetwork(flags)}
	flags.StringVar(&r.url, "redis", "", "the `URL` of a Redis or of any node of a cluster: redis[s]://[user:password@]host:port[/db],\n"+
		"with ?master_name=NAME for a sentinel (default $"+redisVariable+")")
	flags.StringVar(&r.prefix, "store-prefix", redisstore.DefaultPrefix, "the server's WithRedisPrefix `text`")
	return r
}

// redisServer is a connected Redis.
type redisServer struct {
	client  redis.UniversalClient
	label   string // holds no password
	replica bool
}

// connect asks the server what it is: a cluster node taken for a lone server
// would list a part of the records as if that were all.
func (r *redisFlags) connect(ctx context.Context, address string) (*redisServer, error) {
	if address = strings.TrimSpace(address); !strings.Contains(address, "://") {
		address = "redis://" + address
	}
	u, err := parseURL("Redis", address)
	if err != nil {
		return nil, err
	}
	query := u.Query()
	mode, label := "standalone", u.Host+u.Path
	if query.Has("master_name") {
		mode, label = "sentinel", query.Get("master_name")+" at the sentinel "+u.Host
	} else if query.Has("addr") {
		mode = "cluster"
	}
	client, err := r.newClient(u, mode)
	if err != nil {
		return nil, err
	}
	greeting, err := r.hello(ctx, client)
	switch {
	case err != nil:
		err = fmt.Errorf("redis at %s: %w", label, err)
	case greeting["mode"] == "sentinel":
		err = usagef("%s is a sentinel; add ?master_name=NAME to the URL", label)
	case greeting["mode"] == "cluster" && mode == "standalone":
		_ = client.Close()
		client, err = r.newClient(u, "cluster")
		return &redisServer{client: client, label: label}, err
	default:
		return &redisServer{client, label, greeting["role"] == "replica" && mode != "cluster"}, nil
	}
	_ = client.Close()
	return nil, err
}

// hello needs no permission. From a server too old to greet, the greeting is empty.
func (r *redisFlags) hello(ctx context.Context, client redis.UniversalClient) (map[string]any, error) {
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	greeting := redis.NewMapStringInterfaceCmd(ctx, "hello")
	if err := client.Process(ctx, greeting); !isReply(err) {
		return greeting.Val(), err
	}
	return nil, client.Ping(ctx).Err()
}

func isReply(err error) bool {
	_, is := errors.AsType[redis.Error](err)
	return is
}

func (r *redisFlags) newClient(u *url.URL, mode string) (redis.UniversalClient, error) {
	bounded, query := *u, u.Query()
	for _, limit := range []string{"dial_timeout", "read_timeout", "write_timeout"} {
		if !query.Has(limit) {
			query.Set(limit, r.timeout.String())
		}
	}
	bounded.RawQuery = query.Encode()

	var err error
	switch mode {
	case "sentinel":
		var o *redis.FailoverOptions
		if o, err = redis.ParseFailoverURL(bounded.String()); err == nil {
			return r.secure(o.TLSConfig, func() redis.UniversalClient { return redis.NewFailoverClient(withoutRouting(o)) })
		}
	case "cluster":
		var o *redis.ClusterOptions
		if o, err = redis.ParseClusterURL(bounded.String()); err == nil {
			return r.secure(o.TLSConfig, func() redis.UniversalClient { return redis.NewClusterClient(o) })
		}
	default:
		var o *redis.Options
		if o, err = redis.ParseURL(bounded.String()); err == nil {
			return r.secure(o.TLSConfig, func() redis.UniversalClient { return redis.NewClient(o) })
		}
	}
	if query.Has("password") { // which may have spilt into what err quotes
		return nil, usagef("the Redis URL has a bad scheme, database or option; percent-encode any & in its password")
	}
	return nil, usageError{err}
}

// withoutRouting drops the options that would read from replicas.
func withoutRouting(o *redis.FailoverOptions) *redis.FailoverOptions {
	o.RouteByLatency, o.RouteRandomly, o.ReplicaOnly = false, false, false
	return o
}

// secure applies the TLS flags to config before open uses it.
func (r *redisFlags) secure(config *tls.Config, open func() redis.UniversalClient) (redis.UniversalClient, error) {
	if config != nil {
		if err := r.loadTLSFiles(config); err != nil {
			return nil, err
		}
	} else if r.hasTLSFiles() {
		return nil, usagef("the -tls flags need a rediss:// URL")
	}
	return open(), nil
}
