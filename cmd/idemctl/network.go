package main

import (
	"crypto/tls"
	"crypto/x509"
	"flag"
	"net/url"
	"os"
	"strings"
	"time"
)

// networkFlags apply to every connection that a command makes.
type networkFlags struct {
	timeout       time.Duration
	ca, cert, key string
}

func declareNetwork(flags *flag.FlagSet) *networkFlags {
	n := new(networkFlags)
	flags.DurationVar(&n.timeout, "timeout", 5*time.Second, "the limit for each operation, as a `duration`")
	flags.StringVar(&n.ca, "tls-ca", "", "trust the certificates in this PEM `file` for Redis or gRPC, in place of the system's")
	flags.StringVar(&n.cert, "tls-cert", "", "the PEM `file` of a client certificate")
	flags.StringVar(&n.key, "tls-key", "", "the PEM `file` of that certificate's key")
	return n
}

func (n *networkFlags) check() error {
	if n.timeout < time.Millisecond || n.timeout > time.Hour {
		return usagef("-timeout must be from 1ms to 1h")
	}
	return nil
}

func (n *networkFlags) hasTLSFiles() bool { return n.ca != "" || n.cert != "" || n.key != "" }

func (n *networkFlags) loadTLSFiles(config *tls.Config) error {
	if n.ca != "" {
		pem, err := os.ReadFile(n.ca)
		if err != nil {
			return usagef("-tls-ca: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return usagef("-tls-ca: %s holds no PEM certificate", n.ca)
		}
	}
	if n.cert != "" || n.key != "" {
		pair, err := tls.LoadX509KeyPair(n.cert, n.key)
		if err != nil {
			return usagef("-tls-cert and -tls-key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return nil
}

// parseURL quotes no part of text in its errors. A password with a character
// that was not escaped spills into the host or the path, which later errors quote.
func parseURL(what, text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err == nil {
		_, err = url.ParseQuery(u.RawQuery)
	}
	if err != nil || u.Opaque != "" || strings.Contains(text, "#") || strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, usagef("the %s URL is malformed; percent-encode any of @/?#%%&; in its password", what)
	}
	if u.Hostname() == "" && u.Scheme != "unix" && u.Query().Get("host") == "" {
		return nil, usagef("the %s URL has no host", what)
	}
	return u, nil
}
