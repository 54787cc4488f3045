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

# These run once more, with Thread::Light in the place of Thread.
LIGHT = %w[
  test/ruby/test_{thread,thread_*,threadgroup}.rb test/monitor/test_*.rb test/test_timeout.rb
  spec/ruby/core/{conditionvariable,mutex,queue,sizedqueue,thread,threadgroup} spec/ruby/library/{monitor,timeout}
].freeze

def expand(patterns, tree)
  patterns.flat_map { |pattern| Dir.glob(pattern, base: tree).tap { abort "check-parity: #{tree} has no #{pattern}" if _1.empty? } }.uniq
end

def accepted(file, side)
  entries = YAML.load_file("#{__dir__}/#{file}").select { !block_given? || yield(_1) }
  abort "check-parity: a difference is listed without its reason" unless entries.all? { _1["reason"] }
  entries.flat_map { _1.fetch("tests").product([_1.fetch(side)]) }.to_h
end

tree, logs = ARGV
choice = ENV.fetch("PARITY", "")
paths = expand({ "" => ALL, "quick" => QUICK, "light" => LIGHT }.fetch(choice) { choice.split }, tree)
paths.delete("test/openssl/test_engine.rb") # it defines no test with OpenSSL 3

unless (slice = ENV.fetch("TIME_SLICE", "")).empty?
  time_slice = Float(slice)
  Fiber.set_scheduler(:builtin).time_slice = time_slice # a refusal shows once, rather than in every test
  Fiber.set_scheduler(nil)
end

limit = 60 * Float(ENV.fetch("RUBY_TEST_TIMEOUT_SCALE", 1))
FileUtils.mkdir_p(logs)
$stdout.sync = true
sides = {
  fiber: [choice == "light" ? [] : paths, accepted("differences.yml", "fiber") { !time_slice || _1["time_slice"] != false }],
  light: [paths & expand(LIGHT, tree), accepted("light_differences.yml", "light")]
}
results = sides.reject { |_, (chosen, _)| chosen.empty? }.map do |side, (chosen, differences)|
  puts "Threads against each #{Comparison::SIDES.fetch(side)}:"
  Comparison.new(chosen.map { Suite.new(_1, tree:, logs:, limit:, time_slice:) }, differences, side:).run
end
exit results.all?
