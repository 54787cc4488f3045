# frozen_string_literal: true

# Usage: ruby check.rb TREE LOGS, by way of tool/check-parity.
require "yaml"
require_relative "comparison"

QUICK = %w[
  test/ruby/test_{process,thread,io,io_buffer,io_timeout,pipe,readpartial,signal,sleep,thread_cv}.rb
  test/socket/test_{basicsocket,nonblock,tcp,udp,unix}.rb test/openssl/test_pair.rb test/io/{nonblock,wait}/test_*.rb
  test/monitor/test_*.rb test/test_timeout.rb test/zlib/test_*.rb
  spec/ruby/core/{conditionvariable,io,mutex,queue,sizedqueue,thread} spec/ruby/library/{socket,timeout}
].freeze

# The slowest come first, so that none is left to run alone at the end.
ALL = %w[
  test/ruby/test_{process,io,thread}.rb spec/ruby/core/process
  test/ruby/test_{io_*,file*,dir,argf,pipe,readpartial,signal,sleep,system,thread_*,threadgroup}.rb
  test/{socket,openssl,net,zlib,monitor,io/nonblock,io/wait}/**/test_*.rb test/test_{open3,pty,tempfile,timeout}.rb
  spec/ruby/core/{conditionvariable,dir,file,io,mutex,queue,signal,sizedqueue,thread,threadgroup}
  spec/ruby/core/kernel/{backtick,fork,open,select,sleep,spawn,system}_spec.rb
  spec/ruby/library/{io-wait,monitor,net-http,open3,openssl,socket,tempfile,timeout,zlib}
].freeze

tree, logs = ARGV
choice = ENV.fetch("PARITY", "")
paths = { "" => ALL, "quick" => QUICK }.fetch(choice) { choice.split }.flat_map do |pattern|
  Dir.glob(pattern, base: tree).tap { abort "check-parity: #{tree} has no #{pattern}" if _1.empty? }
end
paths.delete("test/openssl/test_engine.rb") # it defines no test with OpenSSL 3

unless (slice = ENV.fetch("TIME_SLICE", "")).empty?
  time_slice = Float(slice)
  Fiber.set_scheduler(:builtin).time_slice = time_slice # a refusal shows once, rather than in every test
  Fiber.set_scheduler(nil)
end

entries = YAML.load_file("#{__dir__}/differences.yml").reject { time_slice && _1["time_slice"] == false }
abort "check-parity: a difference is listed without its reason" unless entries.all? { _1["reason"] }
accepted = entries.flat_map { _1.fetch("tests").product([_1.fetch("fiber")]) }.to_h
limit = 60 * Float(ENV.fetch("RUBY_TEST_TIMEOUT_SCALE", 1))
FileUtils.mkdir_p(logs)
$stdout.sync = true
exit Comparison.new(paths.uniq.map { Suite.new(_1, tree:, logs:, limit:, time_slice:) }, accepted).run
