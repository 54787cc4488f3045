# frozen_string_literal: true

require_relative "engines"

module Bench
  # A PostgreSQL server that starts on first use, and ends with the benchmark.
  module Database
    def self.url = @url ||= start

    def self.start
      command = ["#{Engines::BUILD}/stock/bin/ruby", "#{Engines::ROOT}/benchmark/postgres.rb"]
      server = IO.popen({ "GEM_HOME" => "#{Engines::BUILD}/gems/stock" }, command, "r+")
      at_exit { server.close }
      server.gets&.chomp || abort("PostgreSQL did not start")
    end
  end
end
